"""The order in which problems are met."""

import random
from collections import defaultdict
from collections.abc import Sequence

from ratoon.core.episodes import Problem
from ratoon.core.seeds import derive_seed

MAX_RUN = 8
"""Problems of one family in a row: enough to share tokens, too few to make a batch one-sided."""


class Deck:
    """Deals every problem once an epoch, shuffled, with a family in short runs.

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
            self._epoch, self._order = epoch, self._shuffled(epoch)
        hand = self._order[start : start + count]
        self.dealt += len(hand)
        return hand

    def _shuffled(self, epoch: int) -> list[int]:
        rng = random.Random(derive_seed(self._seed, epoch))
        runs = []
        for family in self._families.values():
            members = rng.sample(family, len(family)) if len(family) > MAX_RUN else family
            runs += [members[start : start + MAX_RUN] for start in range(0, len(members), MAX_RUN)]
        rng.shuffle(runs)
        return [index for run in runs for index in run]
