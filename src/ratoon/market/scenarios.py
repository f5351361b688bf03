"""The pool of scenarios. An id fixes the markets, and a seed then draws news and outcomes."""

import math
import random
import re
import reprlib
from dataclasses import dataclass, field

from ratoon.core.errors import ConfigError
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Split
from ratoon.market import phrases
from ratoon.market.pricing import Course


@dataclass(frozen=True)
class Level:
    """How much goes on in a world. News and posts are counted by the tick."""

    ticks: int
    questions: int
    news: int
    sources: tuple[str, ...]
    perps: int = 0
    noise: int = 0
    """Further lines of news, which are neutral or about something else."""
    posts: int = 0
    contacts: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()


@dataclass(frozen=True)
class Regime:
    """The market's mood."""

    prices: tuple[int, int]
    """The range of a question's first price, in cents."""
    optimism: float
    """The chance that a perp's trend is up."""
    volatility: float
    funding: float


LEVELS = {
    "easy": Level(ticks=1, questions=2, news=2, sources=("Wire",)),
    "medium": Level(
        ticks=3,
        questions=3,
        perps=1,
        news=2,
        noise=1,
        sources=("Wire", "Blog"),
        posts=1,
        contacts=("Ada", "Ben"),
        groups=("insiders",),
    ),
    "hard": Level(
        ticks=6,
        questions=5,
        perps=2,
        news=3,
        noise=2,
        sources=("Wire", "Blog", "Gossip"),
        posts=2,
        contacts=("Ada", "Ben", "Max"),
        groups=("insiders", "lounge"),
    ),
}
REGIMES = {
    "calm": Regime(prices=(45, 55), optimism=0.5, volatility=0.02, funding=0.0005),
    "bull": Regime(prices=(50, 60), optimism=0.7, volatility=0.03, funding=0.002),
    "bear": Regime(prices=(40, 50), optimism=0.3, volatility=0.03, funding=-0.002),
    "volatile": Regime(prices=(40, 60), optimism=0.5, volatility=0.05, funding=0.0005),
}
DIFFICULTIES = tuple(LEVELS)
_SIZES: dict[Split, int] = {"train": 10_000, "validation": 1000, "test": 1000}
_ID = re.compile(rf"({'|'.join(LEVELS)})-({'|'.join(_SIZES)})-([0-9]{{4}})")


@dataclass(frozen=True)
class Topic:
    """Something that news can be about: a question, a perp, or a subject that has no market."""

    kind: str
    subject: str
    id: str = ""
    question: str = ""
    price: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """The markets and the money that a world begins with."""

    id: str
    difficulty: str
    """easy, medium or hard, or recorded for a snapshot."""
    regime: str
    """calm, bull, bear or volatile, or recorded for a snapshot."""
    ticks: int
    balance: float = 1000.0
    max_stake: float = 100.0
    shuffled_news: bool = False
    """A control: the news is unrelated to the outcomes. A perp's past moves still show its
    trend."""
    caveats: tuple[str, ...] = ()
    """What the log or snapshot behind it could not supply, to be passed on to the user."""
    questions: tuple[Topic, ...] = ()
    perps: tuple[Topic, ...] = ()
    bystanders: tuple[Topic, ...] = ()
    recording: Course | None = field(default=None, repr=False, hash=False)

    def __post_init__(self) -> None:
        if not 0 < self.max_stake <= self.balance < math.inf:
            raise ConfigError("A scenario needs a stake limit above 0, and a balance to match it.")
        if self.recording and self.shuffled_news:
            raise ConfigError("A snapshot is replayed as it was, so its news cannot be shuffled.")


def scenario_ids(difficulty: str, split: Split) -> list[str]:
    """Ids such as ``easy-test-0007``. Regimes rotate by number, and splits share no subjects."""
    level_of(difficulty)
    if split not in _SIZES:
        raise ConfigError(f"The split must be one of {', '.join(_SIZES)}, not {split!r}.")
    return [f"{difficulty}-{split}-{number:04}" for number in range(_SIZES[split])]


def scenario(id: str, *, shuffled_news: bool = False) -> Scenario:
    """The pool's scenario of this id, the same in every process."""
    parts = _ID.fullmatch(id)
    split = next((s for s in _SIZES if parts and parts[2] == s and int(parts[3]) < _SIZES[s]), None)
    if not (parts and split):
        raise ConfigError(f"There is no scenario {reprlib.repr(id)}. Ids look like easy-test-0007.")
    level, regime = LEVELS[parts[1]], [*REGIMES][int(parts[3]) % len(REGIMES)]
    luck = random.Random(derive_seed("scenario", id))
    cast = [(k, subject) for k in phrases.QUESTION_KINDS for subject in phrases.subjects(k, split)]
    cast = luck.sample(cast, level.questions + 2 * level.noise)
    questions = [
        Topic(
            kind,
            subject,
            id=f"m{number}",
            question=phrases.write_question(kind, subject, luck),
            price=luck.randint(*REGIMES[regime].prices) / 100,
        )
        for number, (kind, subject) in enumerate(cast[: level.questions], 1)
    ]
    tickers = luck.sample(phrases.subjects("perp", split), level.perps)
    return Scenario(
        id=id,
        difficulty=parts[1],
        regime=regime,
        ticks=level.ticks,
        shuffled_news=shuffled_news,
        questions=tuple(questions),
        perps=tuple(Topic("perp", name, name, price=luck.randint(10, 99)) for name in tickers),
        bystanders=tuple(Topic(*named) for named in cast[level.questions :]),
    )


def level_of(difficulty: str) -> Level:
    """The settings of a difficulty, or a `ConfigError` if it is unknown."""
    if difficulty not in LEVELS:
        raise ConfigError(f"The difficulty must be one of {', '.join(LEVELS)}, not {difficulty!r}.")
    return LEVELS[difficulty]
