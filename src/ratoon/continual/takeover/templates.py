"""Finding the fixed text that recurring prompts share, and what varies within it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import reduce
from itertools import groupby, pairwise
from operator import or_

from ratoon.core.episodes import Message
from ratoon.formats.json_text import to_json

_TURN = re.compile(r"\x1e(\w+)\x1f")
_SEGMENT = re.compile(r'\x1e\w+\x1f|[^\x1e]+?(?:[.!?:]\s+|\n\s*|["<>]|(?=\x1e)|\Z)')
"""A role, or a sentence, line or heading. Segments are what is either fixed or not."""
_DATED = re.compile(
    r"\b(?:20\d\d\b|\d+[:/]\d|\d{10,13}\b|[AP]M\b|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
    r"|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\w* \d)"
)
"""A date or time is never fixed text, even if all the calls so far were made on one day."""

LEAST_SHARE = 0.02
"""Of a group's prompts, how many must share a text for it to make them a kind of their own."""
HEADING_SHARE = 0.1
"""The same for a mere heading, which may also be a common way for users to begin."""
PASSAGE_CHARS = 150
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
        if self.turns not in (None, prompt.count("\x1e")):
            return None
        if any(other.slots(prompt) is not None for other in self.unless):
            return None
        return [*slots, prompt[at:end]]


def view(slots: Sequence[str]) -> str:
    """What a small model reads of a prompt: only what varies."""
    return "\n".join(map(readable, slots)) or "-"


def find_templates(prompts: Sequence[str], known: Sequence[tuple[Template, str]]) -> list[Template]:
    """Templates that these different prompts fit, and the ``known`` ones' examples do not."""
    found, groups = [], [[_Prompt(prompt) for prompt in prompts]]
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
    def __init__(self, text: str) -> None:
        self.text = text
        self.segments: list[str] = _SEGMENT.findall(text)
        self.messages = list(zip(*[iter(_TURN.split(text)[1:])] * 2, strict=True))

    def headings(self) -> Iterator[str]:
        """The system message, and a line of its own that opens or closes the last message."""
        yield from (text for role, text in self.messages[:1] if role == "system")
        text = self.messages[-1][1]
        if opening := re.match(r"[^\n:]+(?::\s|:?\n)", text):
            yield opening[0]
        if "\n" in text:
            yield text[text.rindex("\n") :]


def _distinct_part(group: Sequence[_Prompt]) -> int:
    """The prompts whose fixed text sets them apart from the rest, as bits, or else 0."""
    everyone, size = (1 << len(group)) - 1, len(group)
    holders = _holders([prompt.segments for prompt in group])
    shared_chars = Counter[int]()
    for segment, part in holders.items():
        if part.bit_count() >= max(2, LEAST_SHARE * size) and not _TURN.match(segment):
            shared_chars[part] += len(segment) if re.search(r"\w", segment) else 0
    common = shared_chars.pop(everyone, 0)
    parts = sorted(+shared_chars, key=lambda part: -part.bit_count())[:_MOST_COMPARED]
    passages = {part for part in parts if shared_chars[part] >= PASSAGE_CHARS}
    for part in parts:
        own = shared_chars[part]
        # Tasks under one long preamble each have a passage. An optional section has no rivals.
        rivals = reduce(or_, (other for other in passages if not other & part), part)
        has_rivals = rivals != part and rivals.bit_count() > 0.9 * size
        is_task = part in passages and (3 * own >= common or has_rivals)
        if (is_task or not common) and not any(_slides(part, other, size) for other in parts):
            return part
    openings = [[] if common else re.findall(r"^(?:\S+ ){3}", p.messages[-1][1]) for p in group]
    headings = _holders([[*p.headings(), *more] for p, more in zip(group, openings, strict=True)])
    for heading, part in sorted(headings.items(), key=lambda item: -item[1].bit_count()):
        is_frequent = max(2, HEADING_SHARE * size) <= part.bit_count() < size
        # A speaker's name opens some transcripts, but also stands within others.
        if is_frequent and sum(heading in prompt.text for prompt in group) == part.bit_count():
            return part
    return 0


def _holders(texts_of_each: Sequence[Sequence[str]]) -> dict[str, int]:
    """For each text that recurs and holds no date, a bit for each prompt that has it."""
    places = defaultdict(list)
    for place, texts in enumerate(texts_of_each):
        for text in dict.fromkeys(texts):
            places[text].append(place)
    return {
        text: sum(1 << place for place in found)
        for text, found in places.items()
        if len(found) >= min(2, len(texts_of_each)) and not _DATED.search(text)
    }


def _slides(part: int, other: int, size: int) -> bool:
    """Whether two texts overlap as neighbouring lines do in a chat's moving history."""
    both = part & other
    is_close = 2 * both.bit_count() >= part.bit_count() and 2 * other.bit_count() < size
    return is_close and both not in (part, other)


def _template_of(group: Sequence[_Prompt]) -> Template:
    holders = _holders([prompt.segments for prompt in group])
    fixed = {segment for segment, part in holders.items() if part.bit_count() == len(group)}

    def outline(prompt: _Prompt) -> list[str | None]:
        kept = (segment if segment in fixed else None for segment in prompt.segments)
        return [s for is_fixed, run in groupby(kept, bool) for s in (run if is_fixed else [None])]

    shared = outline(group[0])
    template = Template(_pieces(shared))
    for prompt in group:
        if template.slots(prompt.text) is None:
            shared = _in_both(shared, outline(prompt))
            template = Template(_pieces(shared))
    turns = {len(prompt.messages) for prompt in group}
    pieces = _widened(template, [prompt.text for prompt in group])
    return Template(pieces, turns.pop() if len(turns) == 1 else None)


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
    for place, values in enumerate(zip(*(template.slots(p) or () for p in prompts), strict=True)):
        opening = _words_before_a_date(_common_start(values))
        ending = _common_start([value[len(opening) :][::-1] for value in values])[::-1]
        pieces[place] += opening
        pieces[place + 1] = re.sub(r"^\S*", "", _DATED.split(ending)[-1]) + pieces[place + 1]
    return tuple(pieces)


def _common_start(texts: Sequence[str]) -> str:
    first, last = min(texts), max(texts)
    differing = (at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return first[: next(differing, len(first))]


def _words_before_a_date(text: str) -> str:
    text = _DATED.split(text, maxsplit=1)[0]
    return text[: max(map(text.rfind, " \n\x1f")) + 1]
