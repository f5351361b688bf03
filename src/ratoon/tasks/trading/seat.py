"""One agent's side of a world, as a conversation."""

import random
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal

from ratoon.core.actions import Decision
from ratoon.core.chats import Message
from ratoon.core.seeds import derive_seed
from ratoon.market import AGENTS, World
from ratoon.tasks.trading.dialogue import Move, habits, next_prompt, read_decision
from ratoon.tasks.trading.prompt import reply_text

Measure = Literal["expected", "realised"]


class Seat:
    """Each tick, `look` and then `answer`. Once the world has ticked, `settle`.

    Attributes:
        seen: The last observation.
        prompt: The conversation up to it.
        moves: The turns so far.
        states: The agent's running totals before each of them.
        profits: By each measure, the profit at the start and after each tick.
    """

    def __init__(self, world: World, name: str, role: str | None = None) -> None:
        self.world, self.name = world, name
        self.seen = world.observe(name)
        self.prompt: tuple[Message, ...] = ()
        self.moves: list[Move] = []
        self.states: list[Mapping[str, Any]] = []
        self.profits: dict[Measure, list[float]] = {"expected": [0.0], "realised": [0.0]}
        self._role = role
        self._luck = random.Random(derive_seed(world.scenario.id, world.seed, name, "script"))

    def look(self) -> None:
        """Add a new observation to the conversation."""
        self.seen = self.world.observe(self.name)
        self.prompt = next_prompt(self.moves, self.seen, self._role)

    def scripted(self, agent: str) -> str:
        """What one of the market's scripted agents would reply."""
        return reply_text(AGENTS[agent](self.seen, self._luck))

    def answer(self, reply: str) -> None:
        """Carry out a reply. One that is not exactly one action is refused."""
        self.states.append(self.world.state(self.name))
        if isinstance(read := read_decision(reply), Decision):
            self.moves.append(Move(self.prompt, reply, read, self.world.act(self.name, read)))
        else:
            self.moves.append(Move(self.prompt, reply, None, read))

    def settle(self) -> None:
        """Note what the tick brought."""
        self.profits["expected"].append(self.world.expected_profit(self.name))
        self.profits["realised"].append(self.world.profit(self.name))

    def gains(self, measure: Measure) -> tuple[float, ...]:
        """What each tick added to the profit, in units of the stake limit."""
        limit = self.world.scenario.max_stake
        return tuple((after - before) / limit for before, after in pairwise(self.profits[measure]))

    def figures(self) -> dict[str, float]:
        """The episode in numbers."""
        return {
            "profit": self.profits["realised"][-1],
            "expected_profit": self.profits["expected"][-1],
            **habits(self.moves),
        }
