"""Finding the fixed text that recurring prompts share, and what varies within it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import reduce
from itertools import groupby, pairwise
from operator import or_

from ratoon.continual.takeover.answers import Style
from ratoon.core.episodes import Message
from ratoon.formats.json_text import to_json

_TURN = re.compile(r"\x1e(\w+)\x1f")
_SEGMENT = re.compile(
    r'\x1e\w+\x1f|[^\x1e]+?(?:[.!?:][ \t\n]+|\n[ \t\n]*|["<>。！？：]|(?=\x1e)|\Z)'  # noqa: RUF001
)
"""A role, or a sentence, line or heading. Segments are what is either fixed or not."""
_DAY = r"(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_MOMENT = (
    rf"(?:{_DAY}|{_MONTH} \d\d?(?:st|nd|rd|th)?|(?:\d\d? )?{_MONTH} 20\d\d|\d+[-/.]\d\d?[-/.]\d+"
    r"|20\d\d|\d\d?:\d\d(?::[\d.]*\d)?(?: ?[AP]M|Z|[+-]\d\d:\d\d)?|\d{10,13})"
)
_DATE = re.compile(rf"(\b{_MOMENT}(?:(?:,? |,? at |T){_MOMENT}){{0,5}}\b)")
"""A date or time is never fixed text, even if all the calls so far were made on one day."""
_SYSTEM = "\x1esystem\x1f"

LEAST_SHARE = 0.02
"""Of a group's prompts, how many must share a text for it to make them a kind of their own."""
TASK_SHARE = 0.15
"""The same, if they are answered like the rest. Rarer passages are taken for retrieved ones."""
SENTENCE_CHARS, PASSAGE_CHARS = 30, 150
_MOST_COMPARED = 500


def flatten(messages: Sequence[Message]) -> str:
    """A conversation as one text, in which no message can imitate the start of another."""
    parts = []
    for message in messages:
        called = [call["function"] for call in message.get("tool_calls") or ()]
        text = (message["content"] or "") + (to_json(called) if called else "")
        parts.append(f"\x1e{message['role']}\x1f" + re.sub("[\x1e\x1f]", " ", text.strip()))
    return "".join(parts)


def readable(text: str) -> str:
    """Flattened text, with each role named on a new line."""
    return _TURN.sub(r"\n\1: ", text).strip()


@dataclass(frozen=True)
class Template:
    """Fixed pieces of a flattened prompt, with a slot between each two."""

    pieces: tuple[str, ...]
    turns: int | None = None
    """The number of messages, if that is fixed too."""
    systems: int | None = None
    """The number of system messages."""
    dates: tuple[int, ...] = ()
    """The slots that hold only a date or time."""
    unless: tuple["Template", ...] = ()
    """Templates with more fixed text, whose prompts would otherwise fit this one as well."""

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))

    @property
    def text(self) -> str:
        return readable("…".join(self.pieces))

    def slots(self, prompt: str) -> list[str] | None:
        """What the prompt has in each slot, or ``None`` if it does not fit."""
        first, *middle, last = self.pieces
        at, end, slots = len(first), len(prompt) - len(last), []
        if at > end or not (prompt.startswith(first) and prompt.endswith(last)):
            return None
        for piece in middle:
            if (found := prompt.find(piece, at, end)) < 0:
                return None
            slots.append(prompt[at:found])
            at = found + len(piece)
        slots.append(prompt[at:end])
        fits = (
            self.turns in (None, prompt.count("\x1e"))
            and self.systems in (None, prompt.count(_SYSTEM))
            and all(_DATE.fullmatch(slots[place]) for place in self.dates)
            and all(other.slots(prompt) is None for other in self.unless)
        )
        return slots if fits else None


def view(slots: Sequence[str]) -> str:
    """What a small model reads of a prompt: only what varies."""
    return "\n".join(map(readable, slots)) or "-"


def find_templates(
    prompts: Mapping[str, Style], known: Sequence[tuple[Template, str]]
) -> list[Template]:
    """Templates that these prompts fit, and that the ``known`` ones' examples do not.

    Text alone cannot tell a short instruction from a phrase that many users type, so the style of
    each prompt's answer has a say.
    """
    by_systems = defaultdict(list)
    for prompt, style in prompts.items():
        by_systems[prompt.count(_SYSTEM)].append(_Prompt(prompt, style))
    found, groups = [], [*by_systems.values()]
    while groups:
        group = groups.pop()
        if part := _distinct_part(group):
            groups += [[p for n, p in enumerate(group) if part >> n & 1 == side] for side in (0, 1)]
        else:
            found.append((_template_of(group), group[0].text))
    others, templates = list(known), []
    for template, example in sorted(found, key=lambda each: -each[0].size):
        covered = (other for other, text in others if template.slots(text) is not None)
        templates.append(replace(template, unless=tuple(replace(t, unless=()) for t in covered)))
        others.append((template, example))
    return templates


class _Prompt:
    def __init__(self, text: str, style: Style) -> None:
        self.text, self.style = text, style
        self.segments: list[str] = [
            segment
            for place, part in enumerate(_DATE.split(text))
            for segment in ([part] if place % 2 else _SEGMENT.findall(part))
        ]
        words = text.rpartition("\x1f")[2].split()
        self.edges = [f"{' '.join(words[:n])}…" for n in (1, 3)] + [f"…{' '.join(words[-3:])}"]


def _distinct_part(group: Sequence[_Prompt]) -> int:
    """The prompts whose fixed text sets them apart from the rest, as bits, or else 0."""
    everyone, size = (1 << len(group)) - 1, len(group)
    least, shared_chars, headed = max(2, LEAST_SHARE * size), Counter[int](), set()
    for segment, part in _holders(prompt.segments for prompt in group).items():
        is_text = re.search(r"\w", segment) and not (_TURN.match(segment) or _DATE.match(segment))
        if is_text and part.bit_count() >= least:
            shared_chars[part] += len(segment)
            headed |= {part} if segment.rstrip().endswith(":") else set()
    common = shared_chars.pop(everyone, 0)
    parts = sorted(shared_chars, key=lambda part: -part.bit_count())[:_MOST_COMPARED]
    long = min(max(common, SENTENCE_CHARS), PASSAGE_CHARS)
    passages = [part for part in parts if shared_chars[part] >= long]
    for part in parts:
        if common:  # Tasks under one preamble each have a passage. An optional one has no rivals.
            rivals = reduce(or_, (other for other in passages if not other & part), 0)
            is_choice = part in passages and rivals and (rivals | part).bit_count() > 0.9 * size
            if is_choice and part.bit_count() >= TASK_SHARE * size:
                return part
        elif part in {*passages, *headed} and not any(_slides(part, o, size) for o in parts):
            return part
    edges = _holders(prompt.edges for prompt in group).values()
    candidates = sorted({*parts, *edges} - {everyone}, key=lambda part: -part.bit_count())
    forms = _holders([prompt.style.form] for prompt in group).values()
    labels = _holders([*filter(None, [prompt.style.label])] for prompt in group).values()
    for part in (part for part in candidates if part.bit_count() >= least):
        if _is_answered_apart(part, everyone & ~part, forms, labels):
            return part
    return 0


def _is_answered_apart(
    part: int, rest: int, forms: Collection[int], labels: Collection[int]
) -> bool:
    """Whether its answers have a form that the rest seldom have, or several labels of their own."""

    def is_own(answers: int) -> bool:
        inside, outside = (answers & part).bit_count(), (answers & rest).bit_count()
        return inside > 0.8 * part.bit_count() and outside < 0.2 * rest.bit_count()

    own = [label for label in labels if not label & rest]
    return any(map(is_own, forms)) or (len(own) > 1 and is_own(reduce(or_, own)))


def _holders(texts_of_each: Iterable[Sequence[str]]) -> dict[str, int]:
    """For each text that recurs, a bit for each prompt that has it."""
    places = defaultdict(list)
    for place, texts in enumerate(texts_of_each):
        for text in dict.fromkeys(texts):
            places[text].append(place)
    return {text: sum(1 << at for at in found) for text, found in places.items() if len(found) > 1}


def _slides(part: int, other: int, size: int) -> bool:
    """Whether two texts overlap as neighbouring lines do in a chat's moving history."""
    both = part & other
    is_close = 2 * both.bit_count() >= part.bit_count() and 2 * other.bit_count() < size
    return is_close and both not in (part, other)


def _template_of(group: Sequence[_Prompt]) -> Template:
    in_all = set(group[0].segments).intersection(*(prompt.segments for prompt in group))
    fixed = {segment for segment in in_all if not _DATE.fullmatch(segment)}

    def outline(prompt: _Prompt) -> list[str | None]:
        kept = (segment if segment in fixed else None for segment in prompt.segments)
        return [s for is_fixed, run in groupby(kept, bool) for s in (run if is_fixed else [None])]

    shared = outline(group[0])
    template = Template(_pieces(shared))
    for prompt in group:
        if template.slots(prompt.text) is None:
            shared = _in_both(shared, outline(prompt))
            template = Template(_pieces(shared))
    texts = [prompt.text for prompt in group]
    template = Template(_widened(template, texts))
    columns = enumerate(_columns(template, texts))
    dates = tuple(place for place, values in columns if all(map(_DATE.fullmatch, values)))
    [(turns, count)] = Counter(text.count("\x1e") for text in texts).most_common(1)
    usual = turns if count > 0.95 * len(group) else None
    return Template(template.pieces, usual, texts[0].count(_SYSTEM), dates)


def _columns(template: Template, prompts: Sequence[str]) -> Iterator[Sequence[str]]:
    """For each slot, what all the prompts have in it."""
    return zip(*filter(None, map(template.slots, prompts)), strict=True)


def _in_both(one: list[str | None], other: list[str | None]) -> list[str | None]:
    """The segments that two outlines share in order, with ``None`` wherever they differ."""
    changes = SequenceMatcher(None, one, other).get_opcodes()
    return [s for how, at, to, _, _ in changes for s in (one[at:to] if how == "equal" else [None])]


def _pieces(outline: Sequence[str | None]) -> tuple[str, ...]:
    pieces = [""]
    for before, segment in pairwise(["", *outline]):
        if segment is not None:
            pieces[-1] += segment
        elif before is not None:
            pieces.append("")
    return (*pieces, "") if len(pieces) == 1 else tuple(pieces)


def _widened(template: Template, prompts: Sequence[str]) -> tuple[str, ...]:
    """The pieces, with the whole words that each slot always begins and ends with."""
    pieces = list(template.pieces)
    for place, values in enumerate(_columns(template, prompts)):
        if any(_DATE.match(value) for value in values):
            continue
        opening = _DATE.split(_common_start(values))[0]
        opening = opening[: max(map(opening.rfind, " \n\x1f")) + 1]
        ending = _common_start([value[len(opening) :][::-1] for value in values])[::-1]
        if any(_DATE.search(value[-len(ending) - 40 :]) for value in values):
            ending = ""
        pieces[place] += opening
        pieces[place + 1] = re.sub(r"^\S*", "", ending) + pieces[place + 1]
    return tuple(pieces)


def _common_start(texts: Sequence[str]) -> str:
    first, last = min(texts), max(texts)
    differing = (at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return first[: next(differing, len(first))]
