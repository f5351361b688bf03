"""From content to HTML, a screenful at a time."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Generic, TypeVar
from urllib.parse import quote, urlencode

from markupsafe import Markup, escape
from pydantic import Field

from ratoon.core.progress import counted
from ratoon.core.seeds import fingerprint
from ratoon.evaluation.markup import templates_of
from ratoon.evaluation.results import Evaluation
from ratoon.evaluation.statistics import Estimate
from ratoon.store.history import version_label

_MARGIN = 4.0

T = TypeVar("T")

PAGE_SIZE = 20
MAX_TEXT_CHARS = 20_000

PageNumber = Annotated[int, Field(ge=1)]

_ENVIRONMENT = templates_of(__package__)


class Scale:
    """An axis that holds some estimates and the value that they are held against."""

    def __init__(self, estimates: Iterable[Estimate], reference: float | None = 0.0) -> None:
        self.reference = reference
        values = [value for each in estimates for value in (each.value, *(each.interval or ()))]
        values += [] if reference is None else [reference]
        self._low, self._high = min(values, default=0.0), max(values, default=0.0)

    @staticmethod
    def around_zero(gain: Estimate) -> "Scale":
        """With zero in the middle, so that gains in different units line up."""
        reach = max(abs(value) for value in (gain.value, *(gain.interval or ())))
        return Scale([Estimate(0, (-reach, reach))])

    def place(self, value: float) -> str:
        """How far along the axis a value lies, as an SVG length."""
        span = self._high - self._low
        share = (value - self._low) / span if span else 0.5
        return f"{_MARGIN + share * (100 - 2 * _MARGIN):.1f}%"


class Page:
    """A template's name and its variables. All text in them is shown as text."""

    def __init__(self, template: str, /, **content: Any) -> None:
        self._template = _ENVIRONMENT.get_template(f"{template}.html")
        self._content = content

    def render(self, root: str) -> bytes:
        """The page, for an app that is mounted at ``root``."""
        html = self._template.render(self._content, url=partial(_url, root))
        # A browser would drop a NUL, and UTF-8 has no way to write half a surrogate pair.
        return html.replace("\0", "\\x00").encode(errors="backslashreplace")


@dataclass(frozen=True)
class Paged(Generic[T]):
    """One page of a list. A number beyond the end gives the last."""

    everything: Sequence[T]
    wanted: int

    @property
    def last(self) -> int:
        return max(1, math.ceil(len(self.everything) / PAGE_SIZE))

    @property
    def number(self) -> int:
        return min(self.wanted, self.last)

    @property
    def rows(self) -> Sequence[T]:
        return self.everything[(self.number - 1) * PAGE_SIZE : self.number * PAGE_SIZE]


def _url(root: str, path: str, **query: object) -> str:
    asked = urlencode(query, errors="backslashreplace")
    return f"{quote(root)}{path}?{asked}".removesuffix("?")


def _text(value: object) -> str:
    """Text as it is and anything else as JSON, with a note in place of what is too much."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if (excess := len(text) - MAX_TEXT_CHARS) > 0:
        return f"{text[:MAX_TEXT_CHARS]}\n[and {excess:,} more characters]"
    return text


def _with_code(text: str) -> Markup:
    """One of Ratoon's messages, with what it puts between backticks set as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "\N{EN DASH}"
    return f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e9 else f"{value:{sign}z.3g}"


def _time(value: datetime | None) -> str:
    return f"{value.astimezone(UTC):%Y-%m-%d %H:%M}" if value else "\N{EN DASH}"


def _listed(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _labelled(rows: Markup, headings: Sequence[str]) -> Markup:
    """A table's rows, with each cell's heading as its ``data-label``.

    The rows are already escaped, so every tag in them is a template's own.
    """
    column = 0

    def label(tag: re.Match[str]) -> str:
        nonlocal column
        if tag["name"] == "tr":
            column = 0
            return tag[0]
        heading = headings[column] if column < len(headings) else ""
        column += int(tag["span"] or 1)
        return f'{tag[0]} data-label="{escape(heading)}"'

    return Markup(re.sub(r'<(?P<name>tr|td)\b(?: colspan="(?P<span>\d+)")?', label, str(rows)))


_ENVIRONMENT.filters |= {
    "text": _text,
    "with_code": _with_code,
    "number": _number,
    "time": _time,
    "listed": _listed,
    "labelled": _labelled,
    "key": fingerprint,  # any text, as an element's id
}
_ENVIRONMENT.globals |= {
    "Estimate": Estimate,
    "Scale": Scale,
    "counted": counted,
    "version_label": version_label,
    "as_read": partial(Evaluation, trials=()),  # for a metric's `format` and `describe`
}
