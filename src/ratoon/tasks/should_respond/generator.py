"""Generate chats in which an agent must decide whether to answer the last line.

The agent responds when it is addressed by name, in a direct channel, or when its own thread
continues. It stops when told to, and ignores everything else. Labels follow from how a case is
built. The splits share no phrasing, name or topic.
"""

import random
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

from ratoon.core.task import Split
from ratoon.tasks.should_respond.moves import LABELS, MOVES, Action, Move, Setting
from ratoon.tasks.should_respond.typist import Channel, Typist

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


_CHANNELS: dict[Channel, float] = {"group": 75, "voice": 10, "direct": 15}
_SHARED_SETTINGS: dict[Setting, float] = {
    "chatter": 38,
    "agent spoke": 29,
    "agent spoke to others": 17,
    "person spoke": 16,
}
_AGENT_NAMES: dict[str, float] = {"{}": 92, "{}Bot": 3, "Dr. {}": 2, "Uncle {}": 2, "{}_ai": 1}
_HANDLES: dict[str, float] = {"{}": 5, "{}_k": 1, "{}77": 1, "its_{}": 1, "{}.exe": 1, "0x{}": 1}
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
    setting: Setting
    agent: str
    speaker: str
    other: str
    bystander: str


class _Writer:
    """Writes scenes from one split's phrases."""

    def __init__(self, phrases: dict[str, list[str]], rng: random.Random) -> None:
        self._rng = rng
        self._typist = Typist(rng)
        self._names = phrases["names"]
        self._decks = {key: _deck(entries, rng) for key, entries in phrases.items()}

    def cases(self, number: int, size: int) -> list[Case]:
        """Write a scene and `size` alternative last lines.

        Moves that differ only in whom they name share their wording, which makes minimal pairs.
        """
        scene = self._scene()
        history, sequels = self._history(scene)
        names = {"agent": scene.agent, "other": scene.other, None: ""}
        unpaired: dict[tuple[str, bool], tuple[Move, str, str]] = {}
        cases = []
        for move in self._moves(scene.setting)[:size]:
            shape = (move.phrases, move.to is not None)
            if shape in unpaired and unpaired[shape][0] != move:
                _, phrase, template = unpaired.pop(shape)
            else:
                goes_on = move.phrases == "follow_ups"
                phrase = sequels.pop() if goes_on and sequels else next(self._decks[move.phrases])
                lead = self._phrase("ambient") if not goes_on and self._typist.chance(0.15) else ""
                template = self._typist.template(
                    scene.channel, self._on_topic(phrase), addressed=move.to is not None, lead=lead
                )
                unpaired[shape] = (move, phrase, template)
            text = self._typist.fill(template, to=names[move.to], about=names[move.about])
            action, reason = LABELS[move.kind]
            reason = reason.format(agent=scene.agent, other=scene.other)
            lines = (*history, (scene.speaker, text))
            cases.append(
                Case(scene.agent, scene.channel, lines, action, move.kind, reason, number, phrase)
            )
        return cases

    def _scene(self) -> _Scene:
        pick, chance = self._typist.pick, self._typist.chance
        channel = pick(_CHANNELS)
        agent, *names = self._rng.sample(self._names, 4)
        people = [pick(_HANDLES).format(name.lower()) if chance(0.3) else name for name in names]
        setting = "direct" if channel == "direct" else pick(_SHARED_SETTINGS)
        return _Scene(channel, setting, pick(_AGENT_NAMES).format(agent), *people)

    def _moves(self, setting: Setting) -> list[Move]:
        """Draw a training scene's worth of moves that do not all have one label."""
        while True:
            moves = [self._typist.pick(MOVES[setting]) for _ in range(CASES_PER_TRAIN_SCENE)]
            if len({LABELS[move.kind][0] for move in moves}) > 1:
                return moves

    def _history(self, scene: _Scene) -> tuple[list[tuple[str, str]], list[str]]:
        """The lines that come before the last, and any follow-up that is made for them."""
        pick, chance = self._typist.pick, self._typist.chance
        topic = next(self._decks["topics"])

        def line(speaker: str, phrase: str, to: str = "", about: str = "") -> tuple[str, str]:
            text = self._on_topic(phrase, topic)
            template = self._typist.template(scene.channel, text, addressed=bool(to))
            return speaker, self._typist.fill(template, to, about)

        def chatter(lengths: dict[int, float]) -> list[tuple[str, str]]:
            people = self._rng.choices(
                (scene.speaker, scene.other, scene.bystander), k=pick(lengths)
            )
            return [line(person, self._phrase("ambient")) for person in people]

        if scene.setting == "chatter":
            lines = chatter({0: 35, 1: 30, 2: 25, 3: 10})
            if len(lines) > 1 and chance(0.3):
                lines[0] = line(scene.agent, self._phrase("remarks"))
            elif lines and chance(0.2):
                lines[0] = line(scene.bystander, self._phrase("mentions"), about=scene.agent)
            return lines, []
        direct, to_others = scene.setting == "direct", scene.setting == "agent spoke to others"
        if direct and chance(0.4):
            return [], []
        lines = [] if direct else chatter({0: 75, 1: 25})
        if (direct or to_others) and chance(0.25 if direct else 0.6):
            remarks = range(pick({1: 70, 2: 30}))
            return lines + [line(scene.agent, self._phrase("remarks")) for _ in remarks], []

        if chance(0.6):
            question, answer, *sequels = next(self._decks["exchanges"]).split(" | ")
        else:
            question, answer, sequels = (
                next(self._decks["openers"]),
                next(self._decks["answers"]),
                [],
            )
        asker = scene.other if to_others else scene.speaker
        adviser = scene.other if scene.setting == "person spoke" else scene.agent
        named = not direct and chance(0.85 if adviser == scene.agent else 0.3)
        return [*lines, line(asker, question, adviser * named), line(adviser, answer)], sequels

    def _phrase(self, key: str) -> str:
        return self._on_topic(next(self._decks[key]))

    def _on_topic(self, phrase: str, topic: str = "") -> str:
        if "{topic}" not in phrase:
            return phrase
        return phrase.replace("{topic}", topic or next(self._decks["topics"]))
