"""Texts with one label each, and which of a file's columns those are."""

import re
import reprlib
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from ratoon.core.errors import ConfigError, DataError
from ratoon.core.validation import encodable
from ratoon.formats.files import read_rows
from ratoon.formats.rows import Reading, Record, find_column, is_blank, plain

MAX_LABEL_CHARS = 100
MAX_LABELS = 1000

# The usual names of each column. One of the first list is taken before one of the second.
_NAMES = {
    "text": [
        ["text"],
        [
            *("sentence", "utterance", "message", "tweet", "review", "comment", "content"),
            *("query", "question", "prompt", "input", "instruction"),
        ],
    ],
    "label": [
        ["label", "labels"],
        ["category", "class", "intent", "sentiment", "topic", "emotion", "target", "tag"],
    ],
}
_USUAL = tuple(name for tiers in _NAMES.values() for tier in tiers for name in tier)
_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0)?")

_Cells = Mapping[str, Sequence[str]]
"""Each column's non-empty cells, as text."""


@dataclass(frozen=True)
class LabelledRow:
    """A text and its label, with the rest of its record in ``fields``."""

    text: str
    label: str | None
    """``None`` only where a teacher is to give it."""
    fields: dict[str, Any]
    origin: str


def read_labelled(
    path: Path, *, columns: Mapping[str, str], needs_labels: bool = True
) -> Reading[LabelledRow]:
    """Read the columns ``text`` and ``label``. A text may be several, as in ``title+body``."""
    texts = columns["text"].split("+")
    named = {"label": columns["label"]} | {"text" + "+" * n: name for n, name in enumerate(texts)}
    convert = partial(_to_row, parts=list(named)[1:], needs_label=needs_labels)
    return read_rows(path, convert, (), named)


def label_key(label: str) -> str:
    """A key that is equal for labels that differ only in letter case or spacing."""
    return " ".join(label.casefold().split())


def is_free_text(values: Sequence[str]) -> bool:
    """Whether these are too long for labels, or most of them occur only once."""
    counts = Counter(map(label_key, values))
    alone = sum(count == 1 for count in counts.values())
    return 2 * alone > len(values) or fmean(map(len, values)) > MAX_LABEL_CHARS


def find_columns(
    path: Path, given: Mapping[str, str], *, needs_labels: bool = True
) -> tuple[dict[str, str], list[str]]:
    """The file's ``text`` and ``label`` columns, unless ``given``, and the other columns' names.

    Without ``needs_labels``, only a column with a usual name holds labels, and there may be none.

    Raises:
        ConfigError: No column fits a part, or several do.
    """
    records = read_rows(path, lambda record: record, (*_USUAL, *given.values())).rows
    cells: dict[str, list[str]] = {}
    for record in records:
        for name, value in record.fields.items():
            column = cells.setdefault(name, [])
            if isinstance(value, str | int | float) and not is_blank(value):
                column.append(_as_label(value))
    taken = {find_column(name, cells) for names in given.values() for name in names.split("+")}
    free = {name: values for name, values in cells.items() if values and name not in taken}

    repeating = [name for name, values in free.items() if not is_free_text(values)]
    guesses = [name for name in repeating if needs_labels and len(set(free[name])) > 1]
    labels = _usually_named("label", free) or guesses
    if len(labels) > 1 and "text" not in given:  # texts may repeat as well
        longest = max(free, key=lambda name: fmean(map(len, free[name])))
        labels = [name for name in labels if name != longest]
    label = given.get("label", "")
    if not label and (labels or needs_labels):
        label = _named_label_column(_only_candidate("label", labels, cells, path), free)

    free = {name: values for name, values in free.items() if name != label}
    prose = [name for name, values in free.items() if _is_prose(values)]
    texts = [name for name in prose if name not in repeating] or prose
    texts = texts or [name for name in free if not plain(name).endswith("id")]
    filled = {name: values for name, values in free.items() if 2 * len(values) > len(records)}
    usual = _usually_named("text", filled)
    text = given.get("text") or _only_candidate("text", usual or texts, cells, path)

    if label not in _USUAL and plain(label) in map(plain, set(cells.get(label, ()))):
        problem = f"has no header: its first row is a text with the label {label!r}"
        raise DataError(f"{problem}. Put the columns' names above it", str(path))
    others = [name for name in cells if name not in {*taken, text, label}]
    return {"text": text, "label": label}, others


def _to_row(record: Record, parts: Sequence[str], needs_label: bool) -> LabelledRow:
    fields, names = dict(record.fields), record.columns
    texts, label = [fields.pop(part, None) for part in parts], fields.pop("label", None)
    for part, value in zip([*parts, "label"], [*texts, label], strict=True):
        if not isinstance(value, str | int | float | None):
            problem = f"must be one text or number, not {reprlib.repr(value)}"
            raise DataError(problem, field=names[part])
    text = "\n\n".join(str(part).strip() for part in texts if not is_blank(part))
    if not text:
        raise DataError("the text is empty", field=names["text"] or "text")
    if is_blank(label) or label in ("NaN", "#N/A"):
        if not needs_label:
            return LabelledRow(encodable(text), None, fields, record.origin)
        raise DataError("the label is empty", field=names["label"] or "label")
    return LabelledRow(encodable(text), encodable(_as_label(label)), fields, record.origin)


def _as_label(value: Any) -> str:
    """1, "1" and pandas's 1.0 are one label."""
    text = str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())
    return found[1] if (found := _WHOLE_NUMBER.fullmatch(text)) else text


def _is_prose(values: Sequence[str]) -> bool:
    """Whether values are mostly letters, with spaces or non-ASCII text, unlike ids and dates."""
    text = "".join(values[:: len(values) // 200 + 1])
    return 2 * sum(map(str.isalpha, text)) > len(text) and (" " in text or not text.isascii())


def _usually_named(part: str, cells: _Cells) -> list[str]:
    tiers = ([name for name in cells if plain(name) in tier] for tier in _NAMES[part])
    return next(filter(None, tiers), [])


def _named_label_column(label: str, cells: _Cells) -> str:
    """Prefer a column of label names to its matching column of numbers, as a model knows words."""
    numbers = cells[label]
    if all(map(_WHOLE_NUMBER.fullmatch, numbers)) and not is_free_text(numbers):
        for name, words in cells.items():
            if len(words) == len(numbers) and not any(map(_WHOLE_NUMBER.fullmatch, words)):
                pairs = set(zip(numbers, words, strict=True))
                if len(pairs) == len(set(numbers)) == len(set(words)) and "label" in plain(name):
                    return name
    return label


def _only_candidate(part: str, candidates: Sequence[str], cells: _Cells, path: Path) -> str:
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        flags = " or ".join(f"--columns {shlex.quote(f'{part}={name}')}" for name in candidates)
        if part == "text":
            flags += f", or join them with --columns {shlex.quote('text=' + '+'.join(candidates))}"
            flags += ". If one answers another, add --columns prompt=NAME,response=NAME"
        raise ConfigError(f"{path}: several columns could be the {part}. Add {flags}.")
    cause = "none has two or more labels that repeat" if part == "label" else "none holds texts"
    raise ConfigError(
        f"{path}: of the columns {reprlib.repr(list(cells))}, {cause}. For labelled texts, add "
        "--columns text=NAME,label=NAME, and for chats --columns prompt=NAME,response=NAME. "
        "For texts that a --teacher is to label, add --labels."
    )
