"""A task that is played elsewhere, some batches ahead of the updates."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol

from ratoon.core.episodes import Group, Problem
from ratoon.sources.live import Dealer


class PlaysAhead(Protocol):
    """Plays without being waited for. Weights go by the number of updates that they have had."""

    def keep(self, updates: int) -> None:
        """Remember the present weights under this number."""

    def start(
        self, problems: Sequence[Problem], group_size: int, seed: int, updates: int
    ) -> Callable[[], list[Group]]:
        """Begin to play with weights that were kept. What is returned waits for the groups."""


class Clock(Protocol):
    """The part of a run's state that dates a batch."""

    updates: int
    stage_step: int


@dataclass
class _Order:
    hand: list[int]
    seed: int
    updates: int
    wait: Callable[[], list[Group]] | None = None


@dataclass(kw_only=True)
class AheadSource:
    """Has ``max_staleness`` batches played while the present one is learned from.

    Each step takes the oldest batch and orders one more, with the weights that it begins with. So
    no group is staler than that, and which weights play a batch never depends on who was faster.
    """

    player: PlaysAhead
    dealer: Dealer
    clock: Clock
    group_size: int
    batch_size: int
    steps: int
    """Of the stage. A batch for a later one is ordered, in case of a resume, but not played."""
    max_staleness: int

    def __post_init__(self) -> None:
        self._orders: deque[_Order] = deque()

    def next_groups(self, count: int) -> list[Group]:
        self.player.keep(self.clock.updates)
        if count != self.batch_size:  # in place of tied groups, which nobody could foresee
            return self._collect(self._order(count))
        while len(self._orders) <= self.max_staleness:
            self._orders.append(self._order(count))
        for order in islice(self._orders, self.steps - self.clock.stage_step):
            self._start(order)
        return self._collect(self._orders.popleft())

    def state(self) -> dict[str, Any]:
        ahead = [[order.hand, order.seed, order.updates] for order in self._orders]
        return self.dealer.state() | {"ahead": ahead}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.dealer.restore(state)
        # A run that had no workers before its resume has nothing ahead.
        self._orders = deque(_Order(*order) for order in state.get("ahead", ()))

    def _order(self, count: int) -> _Order:
        return _Order(*self.dealer.deal(count), self.clock.updates)

    def _start(self, order: _Order) -> Callable[[], list[Group]]:
        if not order.wait:
            problems = [self.dealer.problems[index] for index in order.hand]
            order.wait = self.player.start(problems, self.group_size, order.seed, order.updates)
        return order.wait

    def _collect(self, order: _Order) -> list[Group]:
        groups = self._start(order)()
        self.dealer.hear(order.hand, groups)
        return [replace(group, staleness=self.clock.updates - order.updates) for group in groups]
