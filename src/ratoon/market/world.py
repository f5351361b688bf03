"""One run of a scenario, shared by any number of agents."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ratoon.core.actions import Decision
from ratoon.core.errors import ConfigError, RunError
from ratoon.core.observations import Holding, Notice, Observation, Receipt
from ratoon.core.seeds import derive_seed
from ratoon.market.exchange import Exchange, Ledger, RefusalError, one_of
from ratoon.market.fate import RELIABILITY, draw_course
from ratoon.market.pricing import Frame
from ratoon.market.scenarios import LEVELS, Scenario
from ratoon.market.social import TO_A_PERSON, Letter, Member, Social, Society, recorded

_ORDERS = {
    "buy": Exchange.buy,
    "sell": Exchange.sell,
    "open_perp": Exchange.open_perp,
    "close_perp": Exchange.close_perp,
    "close_position": Exchange.close_position,
    "trade": Exchange.trade,
}
_GESTURES = {
    "post": Social.post,
    "join_group": Social.join_group,
    "group_message": Social.group_message,
    "research": Social.research,
    "predict": Social.predict,
    **dict.fromkeys(TO_A_PERSON, Social.address),
}


class World:
    """Agents `observe` and `act`, in any order and any number of times, and then it ticks.

    News, prices and outcomes follow from the scenario and the seed alone, whatever agents do.
    Their orders move the prices that later orders get.
    """

    def __init__(self, scenario: Scenario, seed: int = 0, agents: Sequence[str] = ("agent",)):
        if isinstance(agents, str) or not agents or len({*agents}) < len(agents):
            raise ConfigError("A world needs a list of agents, each with a name of its own.")
        if taken := sorted(RELIABILITY.keys() & agents):
            raise ConfigError(f"An agent cannot be called {taken[0]}, which is a source of news.")
        self.scenario, self.seed, self.agents = scenario, seed, tuple(agents)
        self._course = scenario.recording or draw_course(scenario, seed)
        self._tick = 0
        self._ledger = Ledger(agents, scenario.balance)
        self._exchange = Exchange(self._course.frames[0], self._ledger, scenario.max_stake, {})
        level = LEVELS.get(scenario.difficulty)
        contacts, groups = (level.contacts, level.groups) if level else ((), ())
        self._society = Society(dict.fromkeys(agents, Member()), contacts, groups)

    @property
    def finished(self) -> bool:
        """Whether the last tick has passed, which settles all positions."""
        return self._tick == self.scenario.ticks

    @property
    def house(self) -> float:
        """The house's net gain. This plus the agents' balances is constant."""
        return self._ledger.house

    @property
    def best_expected_profit(self) -> float:
        """The sum over ticks of the best opening order's expected profit, given public news.

        With perps or private reports it is a yardstick and not a bound: it holds a perp to the end
        at the usual leverage and ignores private reports, so `informed` can exceed it.
        """
        frames, limit = self._course.frames[:-1], self.scenario.max_stake
        return sum(
            frame.best_order(limit, ticks=1 if self.scenario.recording else len(frames) - tick)
            for tick, frame in enumerate(frames)
        )

    def observe(self, agent: str) -> Observation:
        """What an agent can know now."""
        member, frame = self._society.members[agent], self._exchange.frame
        return Observation(
            balance=self._ledger.cash[agent],
            tick=self._tick,
            ticks_left=self.scenario.ticks - self._tick,
            max_stake=self.scenario.max_stake,
            predictions=self._exchange.predictions(),
            perps=self._exchange.perps(),
            holdings=tuple(
                Holding(held.id, held.market, held.side, held.stake, held.value(frame) - held.stake)
                for held in self._ledger.positions[agent].values()
            ),
            news=frame.news,
            posts=frame.posts + member.feed,
            messages=tuple(letter.notice for letter in member.inbox),
            contacts=self._society.contacts_of(agent),
            groups=tuple(self._society.groups),
            reputation=member.standing.reputation if self._society.contacts else None,
        )

    def act(self, agent: str, decision: Decision) -> Receipt:
        """Carry out an action, or else refuse it with a reason and change nothing."""
        if agent not in self._ledger.cash:
            raise KeyError(agent)
        try:
            if self.finished:
                raise RefusalError("the market has closed")
            if order := _ORDERS.get(decision.action):
                return Receipt(details=order(self._exchange, agent, decision))
            if gesture := _GESTURES.get(decision.action):
                return Receipt(details=gesture(self._social(), agent, decision))
            one_of(decision.action, [*_ORDERS, *_GESTURES, "wait"], "action")
            return Receipt()
        except RefusalError as refusal:
            return Receipt(str(refusal))

    def tick(self) -> None:
        """Move prices, charge funding, liquidate, resolve what has ended, and deliver messages."""
        if self.finished:
            raise RunError("The world has ended, and cannot tick again.")
        following = self._course.frames[self._tick + 1]
        is_last = self._tick + 1 == self.scenario.ticks
        opening = Frame({}, {}) if is_last else following
        for agent in self.agents:
            self._settle(agent, following, opening)
            for source in self._volunteers(agent):
                self._social().report(agent, source)
        self._tick += 1
        self._exchange = self._exchange.at(opening)
        self._society.deliver()

    def fork(self) -> "World":
        """An independent copy of this world, with the same future news and outcomes."""
        twin = copy.copy(self)
        twin._ledger, twin._society = self._ledger.copy(), self._society.copy()
        pushes = dict(self._exchange.pushes)
        twin._exchange = replace(self._exchange, ledger=twin._ledger, pushes=pushes)
        return twin

    def profit(self, agent: str) -> float:
        """An agent's gain so far, with open positions at this tick's opening prices."""
        held = sum(p.value(self._exchange.frame) for p in self._ledger.positions[agent].values())
        return self._ledger.cash[agent] + held - self.scenario.balance

    def expected_profit(self, agent: str) -> float:
        """An agent's profit minus its luck. It has the same mean as `profit`, with less variance.

        Shares count at their true chance, given the news and private reports that it has seen.
        """
        frame, member = self._exchange.frame, self._society.members[agent]
        edge = sum(
            held.payout(frame.chance(held.market, member.evidence(held.market))) - held.value(frame)
            for held in self._ledger.positions[agent].values()
            if not held.is_perp
        )
        return self.profit(agent) + edge - self._ledger.luck[agent]

    def state(self, agent: str) -> dict[str, Any]:
        """An agent's running totals, under the names of a recorded step's state."""
        member, frame = self._society.members[agent], self._exchange.frame
        return {
            "agentBalance": self._ledger.cash[agent],
            "agentPnL": self.profit(agent),
            "openPositions": len(self._ledger.positions[agent]),
            "activeMarkets": len(frame.predictions) + len(frame.perps),
            "unreadMessages": sum(letter.personal for letter in member.inbox),
        } | recorded(member.standing)

    def in_hindsight(self, receipt: Receipt) -> Receipt:
        """A bet's or forecast's receipt with ``correct`` added, once its market has resolved."""
        details, market = receipt.details, receipt.details.get("marketId")
        if market is None or "pnl" in details or market in self._exchange.frame.predictions:
            return receipt
        correct = self._course.outcomes[market] == (details["side"] == "yes")
        return Receipt(details={**details, "correct": correct})

    def _social(self) -> Social:
        return Social(self._society, self._ledger, self._course, self._tick)

    def _volunteers(self, agent: str) -> list[str]:
        """Who reports to an agent unasked: its groups, and at every other tick or so a contact."""
        contacts = self._society.contacts
        turn = derive_seed(self.scenario.id, self.seed, self._tick) % (2 * len(contacts) or 1)
        return [*self._society.members[agent].groups, *contacts[turn : turn + 1]]

    def _settle(self, agent: str, following: Frame, opening: Frame) -> None:
        now, ledger = self._exchange.frame, self._ledger
        for held in [*ledger.positions[agent].values()]:
            market, evidence = held.market, self._society.members[agent].evidence(held.market)
            if held.is_perp:
                price = following.perps.get(market, now.perps[market]).quote.price
                if not (carried := ledger.carry(agent, held, now, price, evidence)):
                    notice = Notice("Exchange", f"{held.id} was liquidated.")
                    self._society.send(agent, Letter(notice))
                elif market not in opening.perps:
                    ledger.expire(agent, carried, price)
            elif market not in opening.predictions:
                outcome = self._course.outcomes[market]
                ledger.resolve(agent, held, outcome, now.chance(market, evidence))
