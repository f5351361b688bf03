"""Reading an answer's deciding fields, and writing an answer back from them.

A small model writes only the deciding values, on one line. That is quick, and the answer that is
built around them is always well formed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal, NamedTuple, Self

from ratoon.core.episodes import ToolCall
from ratoon.core.errors import DataError
from ratoon.core.messages import split_reasoning
from ratoon.core.task import Reply
from ratoon.formats.chat_completions import Choice
from ratoon.formats.json_text import parse_json, to_json

Sort = Literal["labels", "JSON", "XML", "TOON", "tool calls", "free text"]

PASS = "?"
"""What the small model learns to say where only the large one can answer."""
FILLER = "Answered by Ratoon."
MOST_SHAPES = 100
LEAST_ALIKE = 5
"""A shape is kept only if this many answers have it, so that it holds no one user's words."""

_THOUGHTS = {"thought", "thoughts", "thinking", "thoughtprocess", "chainofthought", "reasoning"}
_REASONS = {"reason", "reasons", "rationale", "explanation", "justification", "analysis"}
"""These may also be data, such as why an order is returned. In a tool call they always are."""
_CONFIDENCES = {"confidence", "confidencescore"}
_FENCED = re.compile(r"(```\w*\n)(.*)(\n```)", re.DOTALL)
_XML_LEAF = re.compile(r"<([\w:.-]+)(?: [^<>]*)?>([^<]*)</\1>")
_TOON_KEY = re.compile(r"^([\w.-]+(?: \w+)?)(\[\d+\](?:\{[^{}\n]*\})?)?:(?: +|$)", re.MULTILINE)


class _Field(NamedTuple):
    name: str
    value: Any


class _Answer(NamedTuple):
    sort: Sort
    parts: Sequence[str | _Field]
    """Its text, with each value standing apart."""

    @property
    def fields(self) -> list[_Field]:
        return [part for part in self.parts if isinstance(part, _Field)]


@dataclass(frozen=True)
class Shape:
    """An answer without its deciding values."""

    sort: Sort
    outline: str
    """What else must be equal, such as the names of the tools that are called."""
    names: tuple[str, ...]
    """Of the deciding fields, sorted."""
    types: tuple[tuple[str, ...], ...]
    """For each, the types of the values that it has had."""
    parts: tuple[str | int, ...]
    """Its text, with the place in ``names`` of each value."""


@dataclass(frozen=True)
class Form:
    """How a kind of call is answered."""

    sort: Sort
    ignored: tuple[str, ...] = ()
    """The fields in which a model comments on its own answer."""
    shapes: tuple[Shape, ...] = ()

    @classmethod
    def of(cls, choices: Sequence[Choice]) -> Self:
        """From the answers to different prompts. Free text, unless half of them can be compared."""
        answers = [answer for answer in map(_read, choices) if answer]
        values = defaultdict(list)
        for field in (field for answer in answers for field in answer.fields):
            values[field.name].append(field.value)
        are_calls = any(answer.sort == "tool calls" for answer in answers)
        fillers = {n: _filler(n, v) for n, v in values.items() if _is_commentary(n, v, are_calls)}
        texts = Counter(str(answer.parts) for answer in answers if answer.sort == "labels")
        alike = defaultdict(list)
        for answer in answers:
            fields = _deciding(answer, tuple(fillers))
            is_rare = answer.sort == "labels" and texts[str(answer.parts)] == 1
            decides = fields or answer.sort == "tool calls"
            if decides and not (is_rare or any(_is_prose(field.value) for field in fields)):
                alike[_key(answer, fields)].append(answer)
        least = min(LEAST_ALIKE, len(choices) // 4)
        usual = sorted((a for a in alike.values() if len(a) >= least), key=len, reverse=True)
        del usual[MOST_SHAPES:]
        if not usual or 2 * sum(map(len, usual)) < len(choices):
            return cls("free text")
        return cls(usual[0][0].sort, tuple(fillers), tuple(_shape(a, fillers) for a in usual))

    @property
    def deciding(self) -> list[str]:
        return list(dict.fromkeys(name for shape in self.shapes for name in shape.names if name))

    def target(self, choice: Choice) -> str:
        """What the small model should write for this answer."""
        if self.sort == "free text":
            is_whole = choice.finish_reason != "length" and not choice.tool_calls
            return (is_whole and split_reasoning(choice.content)[1].strip()) or PASS
        if not (answer := _read(choice)):
            return PASS
        fields = _deciding(answer, self.ignored)
        keys = [(shape.sort, shape.outline, shape.names) for shape in self.shapes]
        if (key := _key(answer, fields)) not in keys or any(_is_prose(f.value) for f in fields):
            return PASS
        which = [keys.index(key)] if len(keys) > 1 or not fields else []
        return " | ".join(map(_spelled, [*which, *(field.value for field in fields)]))

    def write(self, target: str) -> Choice | None:
        """The answer that the small model's text stands for, if it stands for one."""
        if target in (PASS, ""):
            return None
        if self.sort == "free text":
            return Choice(target)
        values, shape = _values(target), self.shapes[0]
        if len(self.shapes) > 1 or not shape.names:
            if type(which := values.pop(0)) is not int or which not in range(len(self.shapes)):
                return None
            shape = self.shapes[which]
        if len(values) != len(shape.names) or any(
            _type(value) not in types for value, types in zip(values, shape.types, strict=True)
        ):
            return None
        parts = (p if isinstance(p, str) else _written(shape.sort, values[p]) for p in shape.parts)
        choice = Choice(text := "".join(parts))
        if shape.sort == "tool calls":
            choice = Choice.of(Reply("", tuple(ToolCall(*call) for call in parse_json(text))))
        # A value may hold markup, which would make this another answer.
        return choice if agree(self.target(choice), target) else None


class Style(NamedTuple):
    """What an answer shows of the task that it is for."""

    form: str
    label: str | None = None

    @classmethod
    def of(cls, choice: Choice) -> "Style":
        if not (answer := _read(choice)) or answer.sort == "tool calls":
            return cls("tool calls" if answer else "")
        if answer.sort != "labels":
            return cls(" ".join([answer.sort, *sorted({field.name for field in answer.fields})]))
        [(_, text)] = answer.fields
        return cls("free text") if _is_prose(text) else cls("labels", text)


def agree(one: str, other: str) -> bool:
    """Whether two targets stand for answers whose deciding fields are equal."""
    return one != PASS and _values(one) == _values(other)


def _read(choice: Choice) -> _Answer | None:
    if choice.tool_calls:
        try:
            return _Answer("tool calls", [*_call_parts(choice)])
        except DataError:
            return None
    text = split_reasoning(choice.content)[1].strip()
    fenced = _FENCED.fullmatch(text)
    before, body, after = fenced.groups() if fenced else ("", text, "")
    if isinstance(value := _parsed(body), dict | list):
        return _Answer("JSON", [before, *_json_parts(value, ""), after])
    if _XML_LEAF.search(body) and not re.sub(r"<[^<>]*>", "", _XML_LEAF.sub("", body)).strip():
        return _Answer("XML", [before, *_xml_parts(body), after])
    if body and all(_TOON_KEY.match(line) for line in re.findall(r"^\S.*", body, re.MULTILINE)):
        return _Answer("TOON", [before, *_toon_parts(body), after])
    return _Answer("labels", [_Field("", text)]) if text else None


def _call_parts(choice: Choice) -> Iterator[str | _Field]:
    for place, function in enumerate(call["function"] for call in choice.tool_calls):
        if not isinstance(arguments := parse_json(function["arguments"] or "{}"), dict):
            raise DataError("is not an object")
        yield f"{',' if place else '['}[{to_json(function['name'])},"
        yield from _json_parts(arguments, function["name"])
        yield "]"
    yield "]"


def _json_parts(value: Any, path: str) -> Iterator[str | _Field]:
    if not isinstance(value, dict):
        yield _Field(path, value)
        return
    yield "{"
    for place, (name, inner) in enumerate(value.items()):
        yield f"{', ' if place else ''}{to_json(name)}: "
        yield from _json_parts(inner, f"{path}.{name}" if path else name)
    yield "}"


def _xml_parts(text: str) -> Iterator[str | _Field]:
    at = 0
    for leaf in _XML_LEAF.finditer(text):
        yield from (text[at : leaf.start(2)], _Field(leaf[1], leaf[2].strip()))
        at = leaf.end(2)
    yield text[at:]


def _toon_parts(text: str) -> Iterator[str | _Field]:
    """A nested block or a table is one value."""
    keys = list(_TOON_KEY.finditer(text))
    for key, end in zip(keys, [*(k.start() for k in keys[1:]), len(text)], strict=False):
        value = text[key.end() : end].rstrip()
        yield from (key[0], _Field(key[1] + (key[2] or ""), value), "\n" * (end < len(text)))


def _deciding(answer: _Answer, ignored: Sequence[str]) -> list[_Field]:
    return sorted((f for f in answer.fields if f.name not in ignored), key=lambda f: f.name)


def _key(answer: _Answer, fields: Sequence[_Field]) -> tuple[Sort, str, tuple[str, ...]]:
    """Equal for answers that differ only in their values, spacing and the order of their fields."""
    text = "".join(part for part in answer.parts if isinstance(part, str))
    outline = ""
    if answer.sort == "tool calls":
        outline = " ".join(re.findall(r'\[(".*?"),\{', text))
    elif answer.sort == "XML":
        outline = "".join(re.sub(r"<([\w:.-]+)></\1>|```\w*", "", text).split())
    return answer.sort, outline, tuple(field.name for field in fields)


def _shape(answers: Sequence[_Answer], fillers: dict[str, Any]) -> Shape:
    model, rows = answers[-1], [_deciding(answer, tuple(fillers)) for answer in answers]
    places = {id(field): place for place, field in enumerate(rows[-1])}
    parts = (
        part
        if isinstance(part, str)
        else _written(model.sort, fillers[part.name])
        if part.name in fillers
        else places[id(part)]
        for part in model.parts
    )
    types = (tuple(sorted({_type(f.value) for f in column})) for column in zip(*rows, strict=True))
    return Shape(*_key(model, rows[-1]), tuple(types), tuple(parts))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.rpartition(".")[2]).lower()


def _is_commentary(name: str, values: Sequence[Any], are_calls: bool) -> bool:
    if _plain(name) not in _REASONS or are_calls:
        return _plain(name) in _THOUGHTS | _CONFIDENCES
    given = [value for value in values if value]
    is_varied = 2 * len(set(map(str, given))) > len(given) > 0
    is_wordy = is_varied and median(len(str(value).encode()) for value in given) > 20
    return is_wordy or 2 * sum(map(_is_prose, given)) > len(given)


def _filler(name: str, values: Sequence[Any]) -> Any:
    """The usual confidence, or the usual blank. A reason is never repeated: it may quote a user."""
    [(usual, count)] = Counter(map(to_json, values)).most_common(1)
    if _plain(name) in _CONFIDENCES or (2 * count > len(values) and not parse_json(usual)):
        return parse_json(usual)
    return [FILLER] if any(isinstance(value, list) for value in values) else FILLER


def _is_prose(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_prose, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str):
        return False
    words = len(value.split())
    is_sentence = value.rstrip("\"'").endswith((*".!?。！？",))  # noqa: RUF001
    return words > 10 or len(value) > 200 or (is_sentence and (words > 3 or len(value) > 30))


def _type(value: Any) -> str:
    return "number" if type(value) in (int, float) else type(value).__name__


def _written(sort: Sort, value: Any) -> str:
    return to_json(value) if sort in ("JSON", "tool calls") else str(value)


def _spelled(value: Any) -> str:
    """Text stands bare, unless it could then be read as something else."""
    is_plain = isinstance(value, str) and re.fullmatch(r"[^\s|?][^\n|]*(?<!\s)", value)
    return value if is_plain and _parsed(value) is value else to_json(value).replace("|", r"\u007c")


def _values(target: str) -> list[Any]:
    return [_parsed(spelled.strip()) for spelled in target.split("|")]


def _parsed(text: str) -> Any:
    with suppress(DataError):
        return parse_json(text)
    return text
