"""Generated chats in which an agent must decide whether to answer the last line.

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
from ratoon.integrations.elizaos.view import Action, Channel, Line

Setting = Literal[
    "chatter", "agent spoke", "agent spoke to others", "person spoke", "direct", "crowd"
]

_Target = Literal["agent", "other"]

# A reason says what the line does, then copies out whom it is for. A small model learns these
# steps one by one far sooner than it learns to match names and decide in a single token.
LABELS: dict[str, tuple[Action, str]] = {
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


_T = TypeVar("_T")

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
    "ok {to} {text}": 2,
    "sorry {to}, {text}": 1,
    "thanks {to}, {text}": 1,
    "quick one {to}: {text}": 1,
    "{text}, {to}": 12,
    "{text} {to}": 12,
    "{text} @{to}": 5,
}

# A name may follow these words without a comma. After others it could be read as an object,
# as in "stop interrupting Ada".
_CLAUSE_END = re.compile(
    r"\b(me|you|us|it|this|that|up|now|please|here|there|today|again|already|quiet|away|"
    r"morning|lot|much|alone|yourself|anymore)\W*$"
)

_SPELLINGS: dict[Callable[[str], str], float] = {str: 68, str.lower: 30, str.upper: 2}

CASES_PER_TRAIN_SCENE = 4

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


@dataclass(frozen=True)
class Move:
    """One way to write a last line: a phrase list, whom the line calls and whom it is about."""

    kind: str
    phrases: str
    to: _Target | None = None
    about: _Target | None = None


# Weights are percentages. Every shared setting gives each action about the same share, so the
# earlier lines alone do not tell the label.
MOVES: dict[Setting, dict[Move, float]] = {
    "chatter": {
        Move("addressed", "requests", to="agent"): 22,
        Move("addressed", "mentions", to="agent", about="other"): 1,
        Move("innocent stop word", "innocent_requests", to="agent"): 7,
        Move("other addressed", "requests", to="other"): 10,
        Move("other addressed", "innocent_requests", to="other"): 1,
        Move("other addressed", "mentions", to="other", about="agent"): 1,
        Move("other told to stop", "stops", to="other"): 6,
        Move("talked about", "mentions", about="agent"): 13,
        Move("ambient", "mentions", about="other"): 2,
        Move("ambient", "ambient"): 14,
        Move("ambient stop word", "innocent_ambient"): 4,
        Move("stop", "stops", to="agent"): 19,
    },
    "agent spoke": {
        Move("thread", "follow_ups"): 36,
        Move("addressed", "requests", to="agent"): 5,
        Move("innocent stop word", "innocent_requests", to="agent"): 2,
        Move("other addressed", "requests", to="other"): 19,
        Move("other addressed", "follow_ups", to="other"): 6,
        Move("other addressed", "innocent_requests", to="other"): 2,
        Move("other addressed", "mentions", to="other", about="agent"): 4,
        Move("other told to stop", "stops", to="other"): 7,
        Move("stop", "stops"): 12,
        Move("stop", "stops", to="agent"): 7,
    },
    "agent spoke to others": {
        Move("addressed", "requests", to="agent"): 24,
        Move("innocent stop word", "innocent_requests", to="agent"): 3,
        Move("other addressed", "requests", to="other"): 12,
        Move("talked about", "mentions", about="agent"): 5,
        Move("ambient", "ambient"): 22,
        Move("stop", "stops"): 14,
        Move("stop", "stops", to="agent"): 20,
    },
    "person spoke": {
        Move("addressed", "requests", to="agent"): 25,
        Move("innocent stop word", "innocent_requests", to="agent"): 6,
        Move("other thread", "follow_ups"): 22,
        Move("other addressed", "requests", to="other"): 9,
        Move("other told to stop", "stops", to="other"): 7,
        Move("talked about", "mentions", about="agent"): 6,
        Move("ambient", "ambient"): 4,
        Move("stop", "stops", to="agent"): 21,
    },
    "direct": {
        Move("direct", "requests"): 28,
        Move("direct", "follow_ups"): 10,
        Move("direct", "mentions", about="other"): 4,
        Move("direct", "ambient"): 12,
        Move("direct", "innocent_ambient"): 4,
        Move("addressed", "requests", to="agent"): 8,
        Move("innocent stop word", "innocent_requests"): 14,
        Move("stop", "stops"): 16,
        Move("stop", "stops", to="agent"): 4,
    },
}


# For views, which leave the model free to learn more: a name anywhere in a line, and crowds.
_NAMED_INSIDE = {
    Move("addressed", "calls", about="agent"): 22,
    Move("other addressed", "calls", about="other"): 5,
    Move("stop", "named_stops", about="agent"): 7,
    Move("other told to stop", "named_stops", about="other"): 2,
    Move("talked about", "mentions", about="agent"): 12,
    Move("innocent stop word", "innocent_requests", to="agent"): 4,
    Move("ambient", "nouns", about="agent"): 1.5,
}
_IN_A_CROWD: dict[Move, float] = {
    Move("addressed", "calls", about="agent"): 6,
    Move("addressed", "advice", to="agent"): 2,
    Move("addressed", "reports", to="agent"): 2,
    Move("addressed", "details", to="agent"): 5,
    Move("other addressed", "details", to="other"): 4,
    Move("other addressed", "advice", to="other"): 4,
    Move("other addressed", "reports", to="other"): 3,
    Move("stop", "stops", to="agent"): 6,
}
_CROWDS = 0.4
"""The share of group chats in which several conversations cross."""


@dataclass(frozen=True)
class Typist:
    """Turns phrases into lines. Its choices never depend on a line's label."""

    rng: random.Random

    def template(self, channel: Channel, text: str, *, addressed: bool, lead: str = "") -> str:
        """Style a phrase as a line that follows ``lead``, leaving `{to}` and `{name}` open."""
        if channel != "voice" and self.chance(0.05):
            text = self._mistype(text)
        if addressed:
            text = self._address(text, channel)
        if lead:
            text = f"{lead}{'.' * lead[-1].isalnum()} {text}"
        return self._style(text, channel)

    def _address(self, text: str, channel: Channel) -> str:
        """Add a place for the name of whoever is called."""
        pattern = self.pick(_ADDRESSES)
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
            i = self.rng.choice(long)
            word, at = words[i], self.rng.randrange(2, len(words[i]) - 2)
            words[i] = word[:at] + word[at + 1] + word[at] + word[at + 2 :]
        return " ".join(words)

    def _style(self, text: str, channel: Channel) -> str:
        """Vary case and punctuation, in the same way for every label."""
        if channel == "voice":
            return text.removesuffix("?").replace("@", "")
        style = self.pick({"plain": 40, "careless": 22, "formal": 35, "shouted": 3})
        if style == "careless":
            return text.removesuffix("?").replace("'", "") if "{name}" not in text else text
        if style == "formal":
            text = re.sub(r"\bi\b", "I", text[0].upper() + text[1:])
            return (
                text
                if text.endswith(("?", ".", "!"))
                else text + self.pick({".": 5, "!": 2, "": 3})
            )
        if style == "shouted":
            return re.sub(r"\{\w+\}", lambda slot: slot[0].lower(), text.upper())
        return text

    def fill(self, template: str, to: str, about: str) -> str:
        """Put the names in: as written, in lower case or in upper case."""
        shouted = template.format(to="", name="").isupper()
        spell = str.upper if shouted else self.pick(_SPELLINGS)
        return template.format(to=spell(to), name=spell(about))

    def pick(self, weights: dict[_T, float]) -> _T:
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability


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


def phrasebook(split: Split, *, varied: bool = False) -> dict[str, list[str]]:
    """Return the names, topics and phrasings that belong to a split, by list name."""
    book: dict[str, list[str]] = {}
    for file in ("phrases.toml", "more_phrases.toml")[: 1 + varied]:
        source = resources.files(__package__).joinpath(file).read_text(encoding="utf-8")
        for key, entries in tomllib.loads(source).items():
            own = [entry for i, entry in enumerate(entries) if i % _PERIOD in _POSITIONS[split]]
            book.setdefault(key, []).extend(own)
    return book


def generate(split: Split, count: int, seed: int = 0, *, varied: bool = False) -> list[Case]:
    """Return `count` distinct cases, the same ones for the same arguments.

    A training scene yields four consecutive cases with mixed labels. In the other splits every
    case has its own scene. `varied` adds crowded channels and more phrasings, which a model can
    learn from views, but not from whole prompts in the same time.
    """
    rng = random.Random(f"should-respond/{split}/{seed}")
    writer = _Writer(phrasebook(split, varied=varied), rng, varied)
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

    def __init__(self, phrases: dict[str, list[str]], rng: random.Random, varied: bool) -> None:
        self._rng, self._varied = rng, varied
        self._typist = Typist(rng)
        self._names = phrases["names"]
        self._decks = {key: _deck(entries, rng) for key, entries in phrases.items()}

    def cases(self, number: int, size: int) -> list[Case]:
        """Write a scene and `size` alternative last lines.

        Moves that differ only in whom they name share their wording, which makes minimal pairs.
        """
        scene = self._scene()
        sequels: list[str] = []
        if scene.setting == "crowd":
            history, moves = self._crowd(scene)
        else:
            (history, sequels), moves = self._history(scene), MOVES[scene.setting]
        if self._varied and scene.setting not in ("crowd", "direct"):
            moves = moves | _NAMED_INSIDE
        names = {"agent": scene.agent, "other": scene.other, None: ""}
        unpaired: dict[tuple[str, bool], tuple[Move, str, str]] = {}
        cases = []
        for move in self._moves(moves)[:size]:
            shape = (move.phrases, move.to is not None)
            if shape in unpaired and unpaired[shape][0] != move:
                _, phrase, template = unpaired.pop(shape)
            else:
                goes_on = move.phrases in ("follow_ups", "advice", "reports")
                phrase = sequels.pop() if goes_on and sequels else next(self._decks[move.phrases])
                lead = self._phrase("ambient") if not goes_on and self._typist.chance(0.15) else ""
                if move.phrases == "details":
                    lead = self._phrase("details") if self._typist.chance(0.4) else ""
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
        if self._varied and channel == "group" and chance(_CROWDS):
            setting = "crowd"
        return _Scene(channel, setting, pick(_AGENT_NAMES).format(agent), *people)

    def _moves(self, weights: dict[Move, float]) -> list[Move]:
        """Draw a training scene's worth of moves that do not all have one label."""
        while True:
            moves = [self._typist.pick(weights) for _ in range(CASES_PER_TRAIN_SCENE)]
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

    def _crowd(self, scene: _Scene) -> tuple[list[Line], dict[Move, float]]:
        """Two conversations that cross, and the last lines whose label follows from them.

        In each, one person has a problem and another advises. The agent is in one of them, and the
        speaker in either. A line without a name goes on with the speaker's own conversation.
        """
        rng, chance = self._rng, self._typist.chance
        with_agent = chance(0.5)
        partner, stranger = (scene.agent, scene.other) if with_agent else (scene.other, scene.agent)
        pairs = [
            rng.sample(pair, 2) for pair in ([scene.speaker, partner], [stranger, scene.bystander])
        ]
        threads = [self._thread(*pair) for pair in pairs]
        lines: list[Line] = []
        while threads := [thread for thread in threads if thread]:
            lines.append(rng.choice(threads).pop(0))
        last_other = next(who for who, _ in reversed(lines) if who != scene.speaker)
        is_named = any(
            {speaker, name} == {scene.speaker, partner} and name.lower() in text.lower()
            for speaker, text in lines
            for name in (scene.speaker, partner)
        )
        moves: dict[Move, float] = {**_IN_A_CROWD}
        if is_named or last_other == partner:  # or else a reader could not tell either
            phrases = "reports" if pairs[0][0] == scene.speaker else "advice"
            kind = "thread" if with_agent else "other thread"
            moves |= {Move(kind, phrases): 25, Move(kind, "details"): 30}
        if not with_agent:
            moves[Move("ambient", "problems")] = 6
        return lines, moves

    def _thread(self, asker: str, adviser: str) -> list[Line]:
        """A problem, then advice and reports in turn, which often name whom they are for."""
        turns = [(asker, "problems", "")]
        turns += [(adviser, "advice", asker), (asker, "reports", adviser)] * 2
        start = self._typist.pick({0: 60, 1: 40})
        lines = []
        for speaker, phrases, to in turns[start : start + self._rng.randint(1 + start, 3 + start)]:
            named = bool(to) and self._typist.chance(0.55)
            phrase = self._phrase("details" if self._typist.chance(0.3) else phrases)
            template = self._typist.template("group", phrase, addressed=named)
            lines.append((speaker, self._typist.fill(template, to, "")))
        return lines

    def _phrase(self, key: str) -> str:
        return self._on_topic(next(self._decks[key]))

    def _on_topic(self, phrase: str, topic: str = "") -> str:
        if "{topic}" not in phrase:
            return phrase
        return phrase.replace("{topic}", topic or next(self._decks["topics"]))
