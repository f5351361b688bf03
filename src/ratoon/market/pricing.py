"""Order costs and price impact, and the records of a world's predetermined course.

Prediction markets use the logarithmic market scoring rule, and the log price of a perp (perpetual
future) is linear in the units traded. In both, a position's cost does not depend on the orders that
built it, so trading back and forth only loses. Depth scales with the stake limit.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ratoon.core.observations import Notice, PerpQuote, PredictionQuote

FEE = 0.02
"""A fraction of the money that goes into or comes out of a prediction market."""

PERP_FEE = 0.001
"""A fraction of the notional value."""

MAINTENANCE = 0.05
"""A perp is liquidated when its margin falls below this share of its notional value."""

MAX_LEVERAGE = 10.0
USUAL_LEVERAGE = 5.0
_LIQUIDITY = 10  # at a stake limit of 100, a full stake moves a price from 0.50 to 0.55
_PERP_DEPTH = 2000  # at that limit, a notional of 1,000 moves a perp by 0.5 %


def logit(chance: float) -> float:
    return math.log(chance / (1 - chance))


def sigmoid(log_odds: float) -> float:
    """The inverse of `logit`, which also takes infinite log-odds."""
    return (1 + math.tanh(log_odds / 2)) / 2


def shares_for(money: float, price: float, max_stake: float) -> float:
    """How many shares some money buys, from a price."""
    liquidity = _LIQUIDITY * max_stake
    return liquidity * math.log1p(math.expm1(money / liquidity) / price)


def share_push(shares: float, max_stake: float) -> float:
    """How far buying shares raises the log-odds of their price."""
    return shares / (_LIQUIDITY * max_stake)


def share_proceeds(shares: float, log_odds: float, max_stake: float) -> float:
    """What selling shares brings in, from a price with these log-odds."""
    after = log_odds - share_push(shares, max_stake)
    return _LIQUIDITY * max_stake * (_softplus(log_odds) - _softplus(after))


def perp_trade(units: float, index: float, push: float, max_stake: float) -> tuple[float, float]:
    """The cost of buying units (negative for a sale), and log(price / index) after the trade."""
    depth = _PERP_DEPTH * max_stake
    moved = units * index / depth
    return depth * math.exp(push) * math.expm1(moved), push + moved


def best_bet(price: float, chance: float, max_stake: float, most: float) -> tuple[float, float]:
    """The expected profit of the best stake on shares that pay with this chance, and that stake."""
    worth = chance * (1 - FEE)
    if worth <= price:
        return 0.0, 0.0
    stake = min(most, _LIQUIDITY * max_stake * math.log((1 - price) / (1 - worth)) / (1 - FEE))
    return chance * shares_for(stake * (1 - FEE), price, max_stake) - stake, stake


def perp_gain(move: float, max_stake: float, stake: float) -> float:
    """The profit of a position at the usual leverage if the price moves so far in its favour."""
    notional = stake * USUAL_LEVERAGE
    return notional * (1 + move - PERP_FEE) - perp_trade(notional, 1, 0, max_stake)[0]


def _softplus(x: float) -> float:
    return max(x, 0) + math.log1p(math.exp(-abs(x)))


@dataclass(frozen=True)
class Perp:
    """A perp's index price at one tick, with its funding rate and drift."""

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
        """The mean of a perp's next return, given this much private evidence."""
        return self.perps[ticker].drift * (2 * self.chance(ticker, evidence) - 1)

    def best_order(self, limit: float, ticks: int) -> float:
        """The highest expected profit of one opening order, with a perp held for ``ticks``."""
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
    """A line of news about one market."""

    notice: Notice
    market: str
    evidence: float
    """What it adds to the log-odds of YES or an upward trend."""


@dataclass(frozen=True)
class Course:
    """Everything in a world that agents cannot affect: prices, news and outcomes."""

    frames: tuple[Frame, ...]
    """One for each tick, and a last one with the perps' closing prices."""
    outcomes: Mapping[str, bool]
    report: Callable[[int, str, str | None], Report] | None = None
    """Maps a tick, a source and a market (None lets the source choose) to a private report."""
