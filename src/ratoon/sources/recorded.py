"""Episodes that were recorded before the run."""

from collections.abc import Mapping, Sequence
from typing import Any

from ratoon.core.episodes import Group
from ratoon.sources.deck import Deck


class RecordedSource:
    """Deals ready-made groups, epoch after epoch."""

    def __init__(self, groups: Sequence[Group], seed: int) -> None:
        self._groups = groups
        self._deck = Deck([group.problem for group in groups], seed)

    def next_groups(self, count: int) -> list[Group]:
        return [self._groups[index] for index in self._deck.deal(count)]

    def state(self) -> dict[str, Any]:
        return {"dealt": self._deck.dealt}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._deck.dealt = state["dealt"]
