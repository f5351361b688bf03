"""Generate chats in which an agent must decide whether to answer the last line.

The agent responds when it is addressed by name, in a direct channel, or when its own thread
continues. It stops when told to, and ignores everything else. Labels follow from how a case is
built. The splits share no phrasing, name or topic.
"""

import random
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Literal, TypeVar

from ratoon.core.task import Split

Action = Literal["RESPOND", "IGNORE", "STOP"]
Channel = Literal["direct", "group", "voice"]

_T = TypeVar("_T")
_Setting = Literal["chatter", "agent spoke", "person spoke", "direct"]
_Target = Literal["agent", "other"]

CASES_PER_TRAIN_SCENE = 4


@dataclass(frozen=True)
class Case:
    """A chat and the right action for its last line, which is never the agent's own.

    `lines` holds (speaker, text) pairs. Cases with the same `scene` share the agent, the channel
    and all lines but the last. `phrase` is the entry of the phrasebook that the last was made from.
    """

    agent: str
    channel: Channel
    lines: tuple[tuple[str, str], ...]
    action: Action
    kind: str
    reason: str
    scene: int
    phrase: str


# A reason says what the line does, then copies out whom it is for. A small model learns these
# steps one by one far sooner than it learns to match names and decide in a single token.
_LABELS: dict[str, tuple[Action, str]] = {
    "addressed": ("RESPOND", "To {agent} (me)"),
    "direct": ("RESPOND", "To {agent} (me)"),
    "thread": ("RESPOND", "Following {agent} (me)"),
    "innocent stop word": ("RESPOND", "To {agent} (me)"),
    "other addressed": ("IGNORE", "To {other}"),
    "other thread": ("IGNORE", "Following {other}"),
    "other told to stop": ("IGNORE", "Stop {other}"),
    "talked about": ("IGNORE", "About {agent}"),
    "ambient": ("IGNORE", "Chat"),
    "ambient stop word": ("IGNORE", "Chat"),
    "stop": ("STOP", "Stop {agent} (me)"),
}


@dataclass(frozen=True)
class _Move:
    """One way to write a last line: a phrase list, whom the line calls and whom it is about."""

    kind: str
    phrases: str
    to: _Target | None = None
    about: _Target | None = None


# Weights are percentages. Every shared setting gives each action about the same share, so the
# earlier lines alone do not tell the label.
_MOVES: dict[_Setting, dict[_Move, float]] = {
    "chatter": {
        _Move("addressed", "requests", to="agent"): 22,
        _Move("addressed", "mentions", to="agent", about="other"): 1,
        _Move("innocent stop word", "innocent_requests", to="agent"): 7,
        _Move("other addressed", "requests", to="other"): 10,
        _Move("other addressed", "innocent_requests", to="other"): 1,
        _Move("other addressed", "mentions", to="other", about="agent"): 1,
        _Move("other told to stop", "stops", to="other"): 6,
        _Move("talked about", "mentions", about="agent"): 13,
        _Move("ambient", "mentions", about="other"): 2,
        _Move("ambient", "ambient"): 10,
        _Move("ambient stop word", "innocent_ambient"): 4,
        _Move("stop", "stops", to="agent"): 23,
    },
    "agent spoke": {
        _Move("thread", "follow_ups"): 26,
        _Move("addressed", "requests", to="agent"): 5,
        _Move("innocent stop word", "innocent_requests", to="agent"): 2,
        _Move("other addressed", "requests", to="other"): 23,
        _Move("other addressed", "follow_ups", to="other"): 6,
        _Move("other addressed", "innocent_requests", to="other"): 2,
        _Move("other addressed", "mentions", to="other", about="agent"): 4,
        _Move("other told to stop", "stops", to="other"): 7,
        _Move("stop", "stops"): 16,
        _Move("stop", "stops", to="agent"): 9,
    },
    "person spoke": {
        _Move("addressed", "requests", to="agent"): 25,
        _Move("innocent stop word", "innocent_requests", to="agent"): 6,
        _Move("other thread", "follow_ups"): 22,
        _Move("other addressed", "requests", to="other"): 9,
        _Move("other told to stop", "stops", to="other"): 7,
        _Move("talked about", "mentions", about="agent"): 6,
        _Move("ambient", "ambient"): 4,
        _Move("stop", "stops", to="agent"): 21,
    },
    "direct": {
        _Move("direct", "requests"): 42,
        _Move("direct", "ambient"): 12,
        _Move("direct", "innocent_ambient"): 4,
        _Move("addressed", "requests", to="agent"): 8,
        _Move("innocent stop word", "innocent_requests"): 14,
        _Move("stop", "stops"): 16,
        _Move("stop", "stops", to="agent"): 4,
    },
}
_CHANNELS: dict[Channel, float] = {"group": 70, "voice": 15, "direct": 15}
_SHARED_SETTINGS: dict[_Setting, float] = {"chatter": 48, "agent spoke": 33, "person spoke": 19}
_ADDRESSES: dict[str, float] = {
    "{to}, {text}": 20,
    "{to} {text}": 14,
    "@{to} {text}": 18,
    "{to}: {text}": 2,
    "hey {to}, {text}": 5,
    "hey {to} {text}": 4,
    "hey @{to} {text}": 2,
    "yo {to} {text}": 2,
    "ok {to}, {text}": 3,
    "um {to}, {text}": 1,
    "{text}, {to}": 12,
    "{text} {to}": 12,
    "{text} @{to}": 5,
}
# A name may follow these words without a comma. After others it could be read as an object,
# as in "stop interrupting Ada".
_CLAUSE_END = re.compile(
    r"\b(me|you|us|it|this|that|up|now|please|here|there|today|again|already|quiet|away|"
    r"morning|lot|much|alone|yourself|anymore)\W*$|\{topic\}\W*$"
)
_SPELLINGS: dict[Callable[[str], str], float] = {str: 68, str.lower: 30, str.upper: 2}
_POSITIONS: dict[Split, tuple[int, ...]] = {
    "train": (0, 1, 2, 3, 5, 6, 8, 9),
    "validation": (7,),
    "test": (4, 10),
}
_PERIOD = sum(map(len, _POSITIONS.values()))


def phrasebook(split: Split) -> dict[str, list[str]]:
    """Return the names, topics and phrasings that belong to a split, by list name."""
    source = resources.files(__package__).joinpath("phrases.toml").read_text(encoding="utf-8")
    return {
        key: [entry for i, entry in enumerate(entries) if i % _PERIOD in _POSITIONS[split]]
        for key, entries in tomllib.loads(source).items()
    }


def generate(split: Split, count: int, seed: int = 0) -> list[Case]:
    """Return `count` distinct cases, the same ones for the same arguments.

    A training scene yields four consecutive cases with mixed labels. In the other splits every
    case has its own scene.
    """
    writer = _Writer(phrasebook(split), random.Random(f"should-respond/{split}/{seed}"))
    size = CASES_PER_TRAIN_SCENE if split == "train" else 1
    cases: list[Case] = []
    seen: set[object] = set()
    while len(cases) < count:
        batch = writer.cases(number=len(cases) // size, size=size)
        chats = {(case.agent, case.channel, case.lines) for case in batch}
        if len(chats) == size and seen.isdisjoint(chats):
            seen |= chats
            cases += batch
    return cases[:count]


def _deck(entries: Sequence[str], rng: random.Random) -> Iterator[str]:
    """Deal entries for ever, each one once before any repeats."""
    while True:
        yield from rng.sample(entries, len(entries))


@dataclass(frozen=True)
class _Scene:
    """Where a chat happens and who is in it. `speaker` writes the last line."""

    channel: Channel
    setting: _Setting
    agent: str
    speaker: str
    other: str
    bystander: str


class _Writer:
    """Writes scenes from one split's phrases."""

    def __init__(self, phrases: dict[str, list[str]], rng: random.Random) -> None:
        self._rng = rng
        self._names = phrases["names"]
        self._decks = {key: _deck(entries, rng) for key, entries in phrases.items()}

    def cases(self, number: int, size: int) -> list[Case]:
        """Write a scene and `size` alternative last lines.

        Moves that differ only in whom they name share their wording, which makes minimal pairs.
        """
        channel = self._pick(_CHANNELS)
        setting: _Setting = "direct" if channel == "direct" else self._pick(_SHARED_SETTINGS)
        scene = _Scene(channel, setting, *self._rng.sample(self._names, 4))
        history = self._history(scene)
        names = {"agent": scene.agent, "other": scene.other, None: ""}
        unpaired: dict[tuple[str, bool], tuple[_Move, str, str]] = {}
        cases = []
        for move in self._moves(setting)[:size]:
            shape = (move.phrases, move.to is not None)
            if shape in unpaired and unpaired[shape][0] != move:
                _, phrase, template = unpaired.pop(shape)
            else:
                phrase = next(self._decks[move.phrases])
                template = self._template(channel, phrase, move.to is not None)
                unpaired[shape] = (move, phrase, template)
            text = self._fill(template, to=names[move.to], about=names[move.about])
            action, reason = _LABELS[move.kind]
            reason = reason.format(agent=scene.agent, other=scene.other)
            lines = (*history, (scene.speaker, text))
            cases.append(
                Case(scene.agent, channel, lines, action, move.kind, reason, number, phrase)
            )
        return cases

    def _moves(self, setting: _Setting) -> list[_Move]:
        """Draw a training scene's worth of moves that do not all have one label."""
        while True:
            moves = [self._pick(_MOVES[setting]) for _ in range(CASES_PER_TRAIN_SCENE)]
            if len({_LABELS[move.kind][0] for move in moves}) > 1:
                return moves

    def _history(self, scene: _Scene) -> list[tuple[str, str]]:
        """Write the zero to two lines that come before the last."""
        topic = next(self._decks["topics"])

        def line(speaker: str, phrases: str, to: str = "", about: str = "") -> tuple[str, str]:
            template = self._template(scene.channel, next(self._decks[phrases]), bool(to), topic)
            return speaker, self._fill(template, to, about)

        if scene.setting == "chatter":
            people = (scene.speaker, scene.other, scene.bystander)
            length = self._pick({0: 40, 1: 35, 2: 25})
            lines = [line(person, "ambient") for person in self._rng.sample(people, length)]
            if length == 2 and self._chance(0.4):
                lines[0] = line(scene.agent, "answers")
            elif length and self._chance(0.2):
                lines[0] = line(scene.bystander, "mentions", about=scene.agent)
            return lines
        if scene.setting == "direct" and self._chance(0.5):
            return []
        adviser = scene.other if scene.setting == "person spoke" else scene.agent
        if self._chance(0.4):
            return [line(adviser, "answers")]
        named = scene.channel != "direct" and self._chance(0.7)
        return [line(scene.speaker, "openers", adviser if named else ""), line(adviser, "answers")]

    def _template(self, channel: Channel, text: str, addressed: bool, topic: str = "") -> str:
        """Style a phrase as a line, leaving `{to}` and `{name}` open."""
        if channel != "voice" and self._chance(0.05):
            text = self._mistype(text)
        if addressed:
            text = self._address(text, channel)
        if "{topic}" in text:
            text = text.replace("{topic}", topic or next(self._decks["topics"]))
        return self._style(text, channel)

    def _address(self, text: str, channel: Channel) -> str:
        """Add a place for the name of whoever is called."""
        pattern = self._pick(_ADDRESSES)
        if channel == "voice":
            pattern = pattern.replace("@", "").replace(":", "")
        if "{name}" in text:
            pattern = "{to}, {text}"
        elif pattern.startswith("{text} ") and not _CLAUSE_END.search(text):
            pattern = pattern.replace(" ", ", ")
        return pattern.replace("{text}", text.removesuffix("?")) + "?" * text.endswith("?")

    def _mistype(self, text: str) -> str:
        """Swap two inner letters of one long word."""
        words = text.split()
        long = [i for i, word in enumerate(words) if len(word) > 5 and word.isalpha()]
        if long:
            i = self._rng.choice(long)
            word, at = words[i], self._rng.randrange(2, len(words[i]) - 2)
            words[i] = word[:at] + word[at + 1] + word[at] + word[at + 2 :]
        return " ".join(words)

    def _style(self, text: str, channel: Channel) -> str:
        """Vary case and punctuation, in the same way for every label."""
        if channel == "voice":
            return text.removesuffix("?")
        style = self._pick({"plain": 40, "careless": 22, "formal": 35, "shouted": 3})
        if style == "careless":
            return text.removesuffix("?").replace("'", "") if "{name}" not in text else text
        if style == "formal":
            text = re.sub(r"\bi\b", "I", text[0].upper() + text[1:])
            return text if text.endswith("?") else text + self._pick({".": 5, "!": 2, "": 3})
        if style == "shouted":
            return re.sub(r"\{\w+\}", lambda slot: slot[0].lower(), text.upper())
        return text

    def _fill(self, template: str, to: str, about: str) -> str:
        """Put the names in: as written, in lower case or in upper case."""
        shouted = template.format(to="", name="").isupper()
        spell = str.upper if shouted else self._pick(_SPELLINGS)
        return template.format(to=spell(to), name=spell(about))

    def _pick(self, weights: dict[_T, float]) -> _T:
        return self._rng.choices(list(weights), list(weights.values()))[0]

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability
