"""Spending a run on the problems that are neither solved nor hopeless."""

import random
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from ratoon.core.episodes import Group, Problem
from ratoon.core.errors import RunError, TaskError
from ratoon.core.rewards import is_tie
from ratoon.core.seeds import derive_seed
from ratoon.sources.deck import Deck

FORMAT_VERSION = 1

MIN_CHANCE = 0.1
"""Whatever was seen so far, since a model changes: it forgets, and it grows into hard problems."""
PRIOR_GROUPS = 0.5
"""How many groups of evidence a guess is worth."""
LEVEL_GROUPS, PROBLEM_GROUPS = 20, 4
"""About how many of its latest groups judge a level, and a problem."""
MAX_RECORDS = 2000
"""Of levels, and of problems. The one that was played longest ago is forgotten."""


class _Record(NamedTuple):
    groups: int = 0
    promise: float = 0.0


class Curriculum:
    """Goes through a deck, and keeps each problem with a chance that follows its promise.

    A problem that was never played has the chance of its level, and a level that was never played
    is taken to be as good as the best. No problem comes twice before the deck has gone round.
    """

    def __init__(self, problems: Sequence[Problem], deck: Deck, seed: int) -> None:
        self._level_of = [problem.level or "" for problem in problems]
        self._deck = deck
        self._seed = seed
        self._levels: dict[str, _Record] = {}
        self._problems: dict[str, _Record] = {}

    def deal(self, count: int) -> list[int]:
        """The indices of the next ``count`` problems."""
        rng = random.Random(derive_seed(self._seed, "curriculum", self._deck.dealt))
        best = max((record.promise for record in self._levels.values()), default=0.0)
        hand: list[int] = []
        while len(hand) < count:
            hand += [i for i in self._deck.deal(1) if rng.random() < self._chance(i, best)]
        return hand

    def hear(self, hand: Sequence[int], groups: Sequence[Group]) -> None:
        """Learn from how the problems at these indices went."""
        for index, group in zip(hand, groups, strict=True):
            if (promise := _promise(group)) is not None:
                _note(self._levels, self._level_of[index], promise, LEVEL_GROUPS)
                _note(self._problems, str(index), promise, PROBLEM_GROUPS)

    def state(self) -> dict[str, Any]:
        """What `restore` needs besides the deck's place, as JSON values."""
        return {
            "version": FORMAT_VERSION,
            "levels": {name: list(record) for name, record in self._levels.items()},
            "problems": {index: list(record) for index, record in self._problems.items()},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        if state["version"] > FORMAT_VERSION:
            raise RunError("The curriculum was saved by a newer Ratoon. Upgrade to resume it.")
        self._levels = {name: _Record(*record) for name, record in state["levels"].items()}
        self._problems = {index: _Record(*record) for index, record in state["problems"].items()}

    def _chance(self, index: int, best: float) -> float:
        """Starts at 1, and moves towards the evidence on the level, then on the problem itself."""
        chance = 1.0
        for record in (self._levels.get(self._level_of[index]), self._problems.get(str(index))):
            if record and best:
                seen = min(record.promise / best, 1.0)
                chance += (seen - chance) * record.groups / (record.groups + PRIOR_GROUPS)
        return max(chance, MIN_CHANCE)


def _promise(group: Group) -> float | None:
    """How much a group had to teach, on any scale. One without scores says nothing either way."""
    scored = [episode.outcome for episode in group.episodes if episode.reward is not None]
    if attained := [outcome.attained for outcome in scored if outcome.attained is not None]:
        if wrong := [share for share in attained if not 0 <= share <= 1]:
            raise TaskError(f"{group.problem.id}: attained is from 0 to 1, not {wrong[0]}.")
        return fmean(attained) * (1 - fmean(attained))
    rewards = [outcome.reward or 0.0 for outcome in scored]
    if len(rewards) < 2:
        return None
    return 0.0 if is_tie(rewards) else stdev(rewards)


def _note(records: dict[str, _Record], name: str, promise: float, span: int) -> None:
    """A plain mean at first, which then fades. The order of the records is that of their age."""
    old = records.pop(name, _Record())
    groups = min(old.groups + 1, span)
    records[name] = _Record(groups, old.promise + (promise - old.promise) / groups)
    if len(records) > MAX_RECORDS:
        del records[next(iter(records))]
