"""The agents' cash and positions, and order execution. A refused order changes nothing."""

import math
import reprlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from ratoon.core.actions import Decision, as_number
from ratoon.core.observations import PerpQuote, PredictionQuote
from ratoon.market import pricing
from ratoon.market.pricing import MAINTENANCE, Frame

Details = dict[str, Any]
"""The result of a successful action."""

CENT = 0.01
_MAX_NAMES_LISTED = 8
_LONGEST_TEXT = 280
_HIGHEST_PRICE = 0.99
_MAX_PERP_PUSH = 0.2
_DEFAULT_STAKE_SHARE = 0.1
_PUSH_DECAY = 0.5


class RefusalError(Exception):
    """Why an action cannot be done, in words for the agent."""


def one_of(name: str | None, names: Collection[str], what: str) -> str:
    """Return ``name`` if it is among ``names``, and otherwise raise `RefusalError`."""
    if name is None or name not in names:
        hint = f"choose {' or '.join(names)}" if 0 < len(names) <= _MAX_NAMES_LISTED else ""
        raise RefusalError(f"there is no {what} {reprlib.repr(name)}{hint and '; '}{hint}")
    return name


def money(amount: object, most: float, limit: str) -> float:
    """Check that an amount is between a cent and ``most``. A refusal calls that bound ``limit``."""
    if (number := as_number(amount)) is None or number < CENT:
        raise RefusalError(f"the amount must be a number, and at least {CENT}")
    if number > most:
        raise RefusalError(f"{number:g} is more than {limit} of {most:.2f}")
    return number


def short_text(text: str | None) -> str:
    """Text on one line, so that it cannot pass for more than one notice."""
    if len(line := " ".join((text or "").split())) > _LONGEST_TEXT:
        raise RefusalError(f"the text is longer than {_LONGEST_TEXT} characters")
    return line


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
        """The value at the tick's opening price, so that orders in this tick cannot inflate it."""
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
    """The agents' cash and positions. The house is the counterparty, so the total is constant.

    Attributes:
        luck: Each agent's profit minus the profit it could expect from what it knew.
    """

    def __init__(self, agents: Iterable[str], balance: float) -> None:
        self.cash = dict.fromkeys(agents, balance)
        self.house = 0.0
        self.luck = dict.fromkeys(self.cash, 0.0)
        self.positions: dict[str, dict[str, Position]] = {agent: {} for agent in self.cash}

    def copy(self) -> "Ledger":
        twin = Ledger((), 0.0)
        twin.cash, twin.house, twin.luck = dict(self.cash), self.house, dict(self.luck)
        twin.positions = {agent: dict(held) for agent, held in self.positions.items()}
        return twin

    def pay(self, agent: str, amount: float) -> None:
        """From the house to an agent, or the other way if it is negative."""
        self.cash[agent] += amount
        self.house -= amount

    def resolve(self, agent: str, position: Position, outcome: bool, chance: float) -> None:
        """Pay out a resolved question. ``chance`` is the chance of YES given the agent's news."""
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


@dataclass
class Exchange:
    """The markets during one tick."""

    frame: Frame
    ledger: Ledger
    max_stake: float
    pushes: dict[str, float]
    """Price impact: how far orders have moved a question's log-odds, or a perp's log price."""

    def at(self, frame: Frame) -> "Exchange":
        """The exchange at the next tick, with each price impact halved."""
        pushes = {market: _PUSH_DECAY * push for market, push in self.pushes.items()}
        return replace(self, frame=frame, pushes=pushes)

    def predictions(self) -> tuple[PredictionQuote, ...]:
        """The questions, at the prices that the next order would start from."""
        return tuple(
            PredictionQuote(id, quote.question, pricing.sigmoid(self._log_odds(id, "yes")))
            if id in self.pushes
            else quote
            for id, quote in self.frame.predictions.items()
        )

    def perps(self) -> tuple[PerpQuote, ...]:
        """The perps, at the prices that the next order would start from."""
        return tuple(replace(p.quote, price=self._price(t)) for t, p in self.frame.perps.items())

    def buy(self, agent: str, order: Decision) -> Details:
        """Spend an amount, fee included, on shares."""
        market = one_of(order.target, self.frame.predictions, "market")
        side = one_of(order.side or "yes", ("yes", "no"), "side")
        stake = self._stake(agent, order.amount)
        if (price := pricing.sigmoid(self._log_odds(market, side))) > _HIGHEST_PRICE:
            raise RefusalError(f"nobody sells {side} shares of {market} any more")
        shares = pricing.shares_for(stake * (1 - pricing.FEE), max(price, 1e-9), self.max_stake)
        self._push_shares(market, side, shares)
        return self._open(agent, Position(market, side, stake, shares), stake * pricing.FEE)

    def open_perp(self, agent: str, order: Decision) -> Details:
        """Put up a margin, fee included, for a position of that size times the leverage."""
        ticker = one_of(order.target, self.frame.perps, "ticker")
        side = one_of(order.side, ("long", "short"), "direction")
        stake = self._stake(agent, order.amount)
        leverage = 1.0 if order.leverage is None else as_number(order.leverage)
        if leverage is None or not 1 <= leverage <= pricing.MAX_LEVERAGE:
            raise RefusalError(f"the leverage must be from 1 to {pricing.MAX_LEVERAGE:g}")
        units = stake * leverage / self._price(ticker) * (1 if side == "long" else -1)
        cost, push = self._perp_trade(ticker, units)
        if push * math.copysign(1, units) > _MAX_PERP_PUSH:
            raise RefusalError(f"nobody takes the other side of a {side} on {ticker} any more")
        fee = abs(cost) * pricing.PERP_FEE
        self.pushes[ticker] = push
        return self._open(agent, Position(ticker, side, stake, units, stake - fee - cost), fee)

    def trade(self, agent: str, order: Decision) -> Details:
        """Buy or open, with a small stake on yes or long unless the order says otherwise."""
        amount = _DEFAULT_STAKE_SHARE * self.max_stake if order.amount is None else order.amount
        if order.target in self.frame.perps:
            return self.open_perp(agent, replace(order, amount=amount, side=order.side or "long"))
        return self.buy(agent, replace(order, amount=amount))

    def sell(self, agent: str, order: Decision) -> Details:
        """Sell the shares that this much of the stake paid for."""
        side = one_of(order.side or "yes", ("yes", "no"), "side")
        return self._close(agent, self._held(agent, f"{order.target}-{side}"), order.amount)

    def close_perp(self, agent: str, order: Decision) -> Details:
        """Close the part that this much of the margin paid for."""
        if not (position := self._held(agent, order.target)).is_perp:
            raise RefusalError(f"{position.market} is not a perp")
        return self._close(agent, position, order.amount)

    def close_position(self, agent: str, order: Decision) -> Details:
        """Close all of a position."""
        position = self._held(agent, order.target)
        return self._close(agent, position, max(position.stake, CENT))

    def _open(self, agent: str, bought: Position, fee: float) -> Details:
        held = self.ledger.positions[agent]
        held[bought.id] = held[bought.id].plus(bought) if bought.id in held else bought
        self.ledger.pay(agent, -bought.stake)
        return _describe(bought, fee)

    def _close(self, agent: str, position: Position, amount: float | None) -> Details:
        amount = money(amount, position.stake + CENT / 2, "your position")
        share = 1.0 if position.stake - amount < CENT else amount / position.stake
        part = Position(position.market, position.side).plus(position, share)
        if part.is_perp:
            cost, push = self._perp_trade(part.market, -part.units)
            fee = abs(cost) * pricing.PERP_FEE
            if (proceeds := part.cash - cost) < fee:
                raise RefusalError(f"{part.id} has lost all its margin at this price")
            self.pushes[part.market] = push
        else:
            log_odds = self._log_odds(part.market, part.side)
            proceeds = pricing.share_proceeds(part.units, log_odds, self.max_stake)
            fee = proceeds * pricing.FEE
            self._push_shares(part.market, part.side, -part.units)
        self.ledger.positions[agent][part.id] = position.plus(part, -1)
        if share == 1:
            del self.ledger.positions[agent][part.id]
        self.ledger.pay(agent, proceeds - fee)
        return _describe(part, fee) | {"pnl": proceeds - fee - part.stake}

    def _held(self, agent: str, name: str | None) -> Position:
        """The position with this id, or the only one in this market."""
        found = [p for p in self.ledger.positions[agent].values() if name in (p.id, p.market)]
        if not found:
            raise RefusalError(f"you hold no position {reprlib.repr(name)}")
        if found[1:]:
            raise RefusalError(f"say which position: {' or '.join(p.id for p in found)}")
        return found[0]

    def _stake(self, agent: str, amount: float | None) -> float:
        money(amount, self.ledger.cash[agent], "your balance")
        return money(amount, self.max_stake, "the stake limit")

    def _log_odds(self, market: str, side: str) -> float:
        yes = pricing.logit(self.frame.predictions[market].yes_price) + self.pushes.get(market, 0)
        return yes if side == "yes" else -yes

    def _push_shares(self, market: str, side: str, shares: float) -> None:
        push = pricing.share_push(shares if side == "yes" else -shares, self.max_stake)
        self.pushes[market] = self.pushes.get(market, 0) + push

    def _price(self, ticker: str) -> float:
        return self.frame.perps[ticker].quote.price * math.exp(self.pushes.get(ticker, 0))

    def _perp_trade(self, ticker: str, units: float) -> tuple[float, float]:
        index = self.frame.perps[ticker].quote.price
        return pricing.perp_trade(units, index, self.pushes.get(ticker, 0), self.max_stake)


def _describe(traded: Position, fee: float) -> Details:
    return {
        "positionId": traded.id,
        "ticker" if traded.is_perp else "marketId": traded.market,
        "side": traded.side,
        "amount": traded.stake,
        "fee": fee,
    }
