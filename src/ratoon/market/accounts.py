"""Who has what, and what a tick does to it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ratoon.market.frames import Frame
from ratoon.market.pricing import MAINTENANCE


@dataclass(frozen=True)
class Position:
    """All of an agent's orders on one side of one market."""

    market: str
    side: str
    stake: float = 0.0
    """What was paid for it, fees included."""
    units: float = 0.0
    """Shares, or units of a perp, which are negative for a short."""
    cash: float = 0.0
    """A perp's margin, less what its units cost."""

    @property
    def id(self) -> str:
        return f"{self.market}-{self.side}"

    @property
    def is_perp(self) -> bool:
        return self.side in ("long", "short")

    def value(self, frame: Frame) -> float:
        """At the tick's opening price, which the agent's own orders cannot have pushed."""
        if self.is_perp:
            return self.cash + self.units * frame.perps[self.market].quote.price
        return self.payout(frame.predictions[self.market].yes_price)

    def payout(self, chance_of_yes: float) -> float:
        """What the shares pay on average."""
        return self.units * (chance_of_yes if self.side == "yes" else 1 - chance_of_yes)

    def plus(self, other: "Position", times: float = 1.0) -> "Position":
        """With a multiple of another position added."""
        stake, units = self.stake + times * other.stake, self.units + times * other.units
        return Position(self.market, self.side, stake, units, self.cash + times * other.cash)


class Ledger:
    """Every sum that an agent gains or loses is the house's loss or gain.

    Attributes:
        luck: How much of each agent's profit it could not expect from what it knew.
    """

    def __init__(self, agents: Iterable[str], balance: float) -> None:
        self.cash = dict.fromkeys(agents, balance)
        self.house = 0.0
        self.luck = dict.fromkeys(self.cash, 0.0)
        self.positions: dict[str, dict[str, Position]] = {agent: {} for agent in self.cash}

    def copy(self) -> "Ledger":
        """One that shares nothing that can change."""
        twin = Ledger((), 0.0)
        twin.cash, twin.house, twin.luck = dict(self.cash), self.house, dict(self.luck)
        twin.positions = {agent: dict(held) for agent, held in self.positions.items()}
        return twin

    def pay(self, agent: str, amount: float) -> None:
        """From the house to an agent, or the other way if it is negative."""
        self.cash[agent] += amount
        self.house -= amount

    def resolve(self, agent: str, position: Position, outcome: bool, chance: float) -> None:
        """Pay for the shares of a question to which the agent could give this chance."""
        del self.positions[agent][position.id]
        self.pay(agent, position.payout(outcome))
        self.luck[agent] += position.payout(outcome) - position.payout(chance)

    def carry(
        self, agent: str, position: Position, now: Frame, price: float, evidence: float
    ) -> Position | None:
        """Charge a perp's funding and move it to a new price, unless that liquidates it."""
        perp = now.perps[position.market]
        expected = perp.quote.price * (1 + now.expected_move(position.market, evidence))
        self.luck[agent] += position.units * (price - expected)
        cash = position.cash - position.units * perp.quote.price * perp.funding
        if cash + position.units * price < MAINTENANCE * abs(position.units) * price:
            del self.positions[agent][position.id]
            return None
        carried = self.positions[agent][position.id] = replace(position, cash=cash)
        return carried

    def expire(self, agent: str, position: Position, price: float) -> None:
        """Close, without a fee, a perp that is no longer traded."""
        del self.positions[agent][position.id]
        self.pay(agent, position.cash + position.units * price)
