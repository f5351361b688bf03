"""One agent's side of a world, as a conversation."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

from ratoon.core.actions import Decision, parse_reply
from ratoon.core.chats import Message
from ratoon.core.observations import Receipt
from ratoon.core.seeds import derive_seed
from ratoon.market import AGENTS, World
from ratoon.tasks.trading.prompt import reply_text, system_message, user_message

Measure = Literal["expected", "realised"]

LONGEST_CONVERSATION = 8
"""In turns. A longer episode, as a snapshot may be, begins a new one, and so fits in a context."""

_BETS = ("buy", "open_perp", "trade")
_TRADES = (*_BETS, "sell", "close_perp", "close_position")


@dataclass(frozen=True)
class Move:
    """One turn."""

    state: Mapping[str, Any]
    """From before the action."""
    prompt: tuple[Message, ...]
    reply: str
    decision: Decision | None
    """``None`` if the reply was not one action."""
    receipt: Receipt


class Seat:
    """Each tick, `look` and then `answer`. Once the world has ticked, `settle`.

    Attributes:
        seen: The last observation.
        messages: The conversation so far.
        moves: The turns so far.
        profits: By each measure, the profit at the start and after each tick.
    """

    def __init__(self, world: World, name: str, role: str | None = None) -> None:
        self.world, self.name = world, name
        self.seen = world.observe(name)
        self.messages: tuple[Message, ...] = ()
        self.moves: list[Move] = []
        self.profits: dict[Measure, list[float]] = {"expected": [0.0], "realised": [0.0]}
        self._role = role
        self._luck = random.Random(derive_seed(world.scenario.id, world.seed, name, "script"))

    def look(self) -> None:
        """Add a new observation to the conversation."""
        self.seen = self.world.observe(self.name)
        if len(self.moves) % LONGEST_CONVERSATION == 0:
            self.messages = (system_message(self.seen, self._role),)
        refusal = self.moves[-1].receipt.refusal if self.moves else None
        self.messages += (user_message(self.seen, refusal),)

    def scripted(self, agent: str) -> str:
        """What one of the market's scripted agents would reply."""
        return reply_text(AGENTS[agent](self.seen, self._luck))

    def answer(self, reply: str) -> None:
        """Carry out a reply. One that is not exactly one action is refused."""
        state, parsed = self.world.state(self.name), parse_reply(reply)
        decision = parsed.decisions[0] if len(parsed.decisions) == 1 else None
        if decision:
            receipt = self.world.act(self.name, decision)
        else:
            receipt = Receipt(parsed.fault or "a turn has only one action")
        self.moves.append(Move(state, self.messages, reply, decision, receipt))
        self.messages += ({"role": "assistant", "content": reply},)

    def settle(self) -> None:
        """Note what the tick brought."""
        self.profits["expected"].append(self.world.expected_profit(self.name))
        self.profits["realised"].append(self.world.profit(self.name))

    def rewards(self, measure: Measure) -> tuple[float, ...]:
        """What each tick added to the profit, in units of the stake limit."""
        limit = self.world.scenario.max_stake
        return tuple((after - before) / limit for before, after in pairwise(self.profits[measure]))

    def figures(self) -> dict[str, float]:
        """The episode in numbers. ``stake``, the mean size of a bet, is absent without one."""
        done = [
            (move.decision.action, move.receipt.details)
            for move in self.moves
            if move.decision and not move.receipt.refusal
        ]
        stakes = [details["amount"] for action, details in done if action in _BETS]
        trades = sum(action in _TRADES for action, _ in done)
        return {
            "profit": self.profits["realised"][-1],
            "expected_profit": self.profits["expected"][-1],
            "trades": trades,
            "trades_per_turn": trades / len(self.moves),
            "refusals": len(self.moves) - len(done),
        } | ({"stake": fmean(stakes)} if stakes else {})
