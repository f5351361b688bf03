"""Questions and news in plain English, and how to read the news again."""

import random
import re
import tomllib
from importlib import resources
from typing import Literal

from ratoon.core.task import Split

Tone = Literal["good", "bad", "neutral"]

_BOOK = tomllib.loads(resources.files(__package__).joinpath("phrases.toml").read_text("utf-8"))
_KINDS = _BOOK["kinds"]
_SPLITS: tuple[Split, ...] = ("train", "train", "train", "train", "validation", "test")
_IS_GOOD = {
    event: tone == "good"
    for kind in _KINDS.values()
    for tone in ("good", "bad")
    for event in kind[tone]
}
_EVENT = re.compile(f" ({'|'.join(map(re.escape, _IS_GOOD))})[,.]")
QUESTION_KINDS = tuple(name for name, kind in _KINDS.items() if "questions" in kind)


def subjects(kind: str, split: Split) -> list[str]:
    """The subjects of one kind in a split. No two splits share a subject."""
    named = enumerate(_KINDS[kind]["subjects"])
    return [subject for i, subject in named if _SPLITS[i % len(_SPLITS)] == split]


def write_question(kind: str, subject: str, luck: random.Random) -> str:
    """A question whose answer is more likely YES after good news about the subject."""
    return str(luck.choice(_KINDS[kind]["questions"]).format(subject))


def write_news(kind: str, subject: str, tone: Tone, luck: random.Random) -> str:
    """One line, of about ten words."""
    event, reaction = luck.choice(_KINDS[kind][tone]), luck.choice(_BOOK["reactions"][tone])
    line = luck.choice(
        [f"{subject} {event}, and {reaction}.", f"{reaction} after {subject} {event}."]
    )
    return line[0].upper() + line[1:]


def read_news(line: str) -> tuple[str, bool] | None:
    """A line's subject in lower case and whether the news is good, or None if it is neutral."""
    if not (event := _EVENT.search(line)):
        return None
    return line[: event.start()].rpartition(" after ")[2].lower(), _IS_GOOD[event[1]]
