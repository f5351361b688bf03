"""The course of a world, which no agent can change. Forks share it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ratoon.core.observations import Notice, PerpQuote, PredictionQuote
from ratoon.market.pricing import best_bet, perp_gain, sigmoid


@dataclass(frozen=True)
class Perp:
    """A perp's index price at one tick, and what lies behind it."""

    quote: PerpQuote
    funding: float
    """The share of its notional value that a long pays at the next tick, and a short receives."""
    drift: float
    """The mean of the next move if the trend is up. If it is down, the mean is the opposite."""


@dataclass(frozen=True)
class Frame:
    """The world at one tick, before anybody trades."""

    predictions: Mapping[str, PredictionQuote]
    perps: Mapping[str, Perp]
    beliefs: Mapping[str, float] = field(default_factory=dict)
    """For each market, the true log-odds of YES or an upward trend, given all that is public."""
    news: tuple[Notice, ...] = ()
    posts: tuple[Notice, ...] = ()

    def chance(self, market: str, evidence: float = 0.0) -> float:
        """The chance of YES, for one who has this much private evidence for it."""
        return sigmoid(self.beliefs[market] + evidence)

    def expected_move(self, ticker: str, evidence: float = 0.0) -> float:
        """The mean of a perp's next return, likewise."""
        return self.perps[ticker].drift * (2 * self.chance(ticker, evidence) - 1)

    def best_order(self, limit: float, ticks: int) -> float:
        """The most that one opening order can expect, if a perp is held for so many ticks."""
        gains = [0.0]
        for id, quote in self.predictions.items():
            price, chance = quote.yes_price, self.chance(id)
            gains.append(best_bet(price, chance, limit, limit)[0])
            gains.append(best_bet(1 - price, 1 - chance, limit, limit)[0])
        for ticker, perp in self.perps.items():
            move = ticks * abs(self.expected_move(ticker) - perp.funding)
            gains.append(perp_gain(move, limit, limit))
        return max(gains)


@dataclass(frozen=True)
class Report:
    """A line about one market."""

    notice: Notice
    market: str
    evidence: float
    """What it adds to the log-odds of YES or an upward trend."""


@dataclass(frozen=True)
class Course:
    """All that will happen."""

    frames: tuple[Frame, ...]
    """One for each tick, and a last one with the perps' closing prices."""
    outcomes: Mapping[str, bool]
    report: Callable[[int, str, str | None], Report] | None = None
    """What a source would say in private at a tick, on a market or on one of its own choice."""
