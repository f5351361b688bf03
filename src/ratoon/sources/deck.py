"""The order in which problems are met."""

import random
from collections import defaultdict
from collections.abc import Sequence

from ratoon.core.episodes import Problem
from ratoon.core.seeds import derive_seed


class Deck:
    """Deals every problem once an epoch, shuffled, with each family in a row.

    Attributes:
        dealt: How many were dealt so far, which is all the state that it has.
    """

    def __init__(self, problems: Sequence[Problem], seed: int) -> None:
        self.dealt = 0
        self._size = len(problems)
        self._seed = seed
        self._families: dict[str, list[int]] = defaultdict(list)
        for index, problem in enumerate(problems):
            self._families[problem.family or problem.id].append(index)
        self._epoch = -1
        self._order: list[int] = []

    def deal(self, count: int) -> list[int]:
        """The indices of the next problems: fewer than ``count`` where the epoch ends."""
        epoch, start = divmod(self.dealt, self._size)
        if epoch != self._epoch:
            families = list(self._families.values())
            random.Random(derive_seed(self._seed, epoch)).shuffle(families)
            self._epoch, self._order = epoch, [index for family in families for index in family]
        hand = self._order[start : start + count]
        self.dealt += len(hand)
        return hand
