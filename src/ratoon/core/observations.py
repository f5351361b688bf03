"""What a market agent is told, by the simulator or through the bridge.

Prediction prices run from 0 to 1, changes are fractions, and sizes are money.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class PredictionQuote:
    """A question, whose shares pay 1 on the side that turns out right."""

    id: str
    question: str
    yes_price: float


@dataclass(frozen=True)
class PerpQuote:
    """A perpetual future."""

    ticker: str
    price: float
    change: float
    """Over the last day."""
    volume: float = 0.0


@dataclass(frozen=True)
class Holding:
    """An open position."""

    id: str
    market: str
    """A prediction market's id, or a ticker."""
    side: str
    """yes, no, long or short."""
    size: float
    unrealized_pnl: float


@dataclass(frozen=True)
class Notice:
    """A piece of news, a post or a message."""

    source: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Observation:
    """All that an agent knows when it acts."""

    balance: float
    tick: int = 0
    ticks_left: int | None = None
    """Including this one, where the world has an end."""
    max_stake: float | None = None
    """The most that one order may put at risk, where there is a limit."""
    predictions: tuple[PredictionQuote, ...] = ()
    perps: tuple[PerpQuote, ...] = ()
    holdings: tuple[Holding, ...] = ()
    news: tuple[Notice, ...] = ()
    posts: tuple[Notice, ...] = ()
    messages: tuple[Notice, ...] = ()
    contacts: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    """The group chats that can be joined or written to."""
    reputation: float | None = None

    @property
    def stake_limit(self) -> float:
        """`max_stake`, or a tenth of the balance where the world sets none."""
        return self.max_stake or self.balance / 10


@dataclass(frozen=True)
class Receipt:
    """What came of an action."""

    refusal: str | None = None
    """Why nothing was done, in words for the agent."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """The result, with the keys of a logged action's result, such as ``pnl``."""
