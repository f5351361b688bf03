"""Where the training loop's groups come from, and in which order problems are met."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ratoon.core.episodes import Group, Problem
from ratoon.core.errors import RunError, TaskError
from ratoon.core.seeds import derive_seed
from ratoon.rollout.player import Plays
from ratoon.rollout.summaries import first_error, is_scored, promise

MAX_RUN = 8
"""The most problems of one family in a row. They share prefixes, but make a batch less varied."""

CURRICULUM_VERSION = 1
MIN_CHANCE = 0.1
"""The least chance that the curriculum keeps a problem, since the model changes as it trains."""
PRIOR_GROUPS = 0.5
"""The weight of the curriculum's prior, in observed groups."""
LEVEL_GROUPS, PROBLEM_GROUPS = 20, 4
"""The window of the curriculum's moving average, in groups, for a level and for a problem."""
MAX_RECORDS = 2000
"""The most levels, and problems, that the curriculum tracks. The least recent is dropped."""

MAX_BATCHES_UNSCORED = 5


class EpochSampler:
    """Gives every problem once an epoch, shuffled, keeping a family's problems in short runs.

    Attributes:
        drawn: How many were drawn so far, which is all the state that it has.
    """

    def __init__(self, problems: Sequence[Problem], seed: int) -> None:
        self.drawn = 0
        self._size = len(problems)
        self._seed = seed
        self._families: dict[str, list[int]] = defaultdict(list)
        for index, problem in enumerate(problems):
            self._families[problem.family or problem.id].append(index)
        self._epoch = -1
        self._order: list[int] = []

    def sample(self, count: int) -> list[int]:
        """The indices of the next problems: fewer than ``count`` where the epoch ends."""
        epoch, start = divmod(self.drawn, self._size)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._shuffled(epoch)
        indices = self._order[start : start + count]
        self.drawn += len(indices)
        return indices

    def _shuffled(self, epoch: int) -> list[int]:
        rng = random.Random(derive_seed(self._seed, epoch))
        runs = []
        for family in self._families.values():
            members = rng.sample(family, len(family)) if len(family) > MAX_RUN else family
            runs += [members[start : start + MAX_RUN] for start in range(0, len(members), MAX_RUN)]
        rng.shuffle(runs)
        return [index for run in runs for index in run]


class _Record(NamedTuple):
    groups: int = 0
    promise: float = 0.0


class Curriculum:
    """Skips problems at random, keeping those with more learning signal (`promise`) more often.

    A problem that was never played has the chance of its level, and a level that was never played
    is taken to be as good as the best. No problem comes twice within an epoch.
    """

    def __init__(self, problems: Sequence[Problem], epochs: EpochSampler, seed: int) -> None:
        self._level_of = [problem.level or "" for problem in problems]
        self._epochs = epochs
        self._seed = seed
        self._levels: dict[str, _Record] = {}
        self._problems: dict[str, _Record] = {}

    def sample(self, count: int) -> list[int]:
        """The indices of the next ``count`` problems."""
        rng = random.Random(derive_seed(self._seed, "curriculum", self._epochs.drawn))
        best = max((record.promise for record in self._levels.values()), default=0.0)
        indices: list[int] = []
        while len(indices) < count:
            indices += [i for i in self._epochs.sample(1) if rng.random() < self._chance(i, best)]
        return indices

    def update(self, indices: Sequence[int], groups: Sequence[Group]) -> None:
        """Learn from how the problems at these indices went."""
        for index, group in zip(indices, groups, strict=True):
            if (seen := promise(group)) is not None:
                _note(self._levels, self._level_of[index], seen, LEVEL_GROUPS)
                _note(self._problems, str(index), seen, PROBLEM_GROUPS)

    def state(self) -> dict[str, Any]:
        """What `restore` needs besides the place in the epoch, as JSON values."""
        return {
            "version": CURRICULUM_VERSION,
            "levels": {name: list(record) for name, record in self._levels.items()},
            "problems": {index: list(record) for index, record in self._problems.items()},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        if state["version"] > CURRICULUM_VERSION:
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


def _note(records: dict[str, _Record], name: str, seen: float, span: int) -> None:
    """Update a mean that turns exponential after ``span`` groups. Records stay in LRU order."""
    old = records.pop(name, _Record())
    groups = min(old.groups + 1, span)
    records[name] = _Record(groups, old.promise + (seen - old.promise) / groups)
    if len(records) > MAX_RECORDS:
        del records[next(iter(records))]


class ProblemSampler:
    """Says which problems are played next: all in turn, or those of a curriculum."""

    def __init__(
        self,
        problems: Sequence[Problem],
        seed: int,
        *,
        curriculum: bool = False,
        needs_rewards: bool = True,
    ) -> None:
        self.problems = problems
        self._needs_rewards = needs_rewards
        self._seed = seed
        self._epochs = EpochSampler(problems, seed)
        self._curriculum = Curriculum(problems, self._epochs, seed) if curriculum else None
        self._batches_unscored = 0

    def sample(self, count: int) -> tuple[list[int], int]:
        """The indices of up to ``count`` problems, and the seed to play them with."""
        seed = derive_seed(self._seed, "play", self._epochs.drawn)
        return (self._curriculum or self._epochs).sample(count), seed

    def update(self, indices: Sequence[int], groups: Sequence[Group]) -> None:
        """Update the curriculum with the results, and raise if the task never gives a score."""
        if self._curriculum:
            self._curriculum.update(indices, groups)
        if self._needs_rewards:
            scored = any(map(is_scored, groups))
        else:
            scored = any(e.turns and not e.error for group in groups for e in group.episodes)
        self._batches_unscored = 0 if scored else self._batches_unscored + 1
        if self._batches_unscored >= MAX_BATCHES_UNSCORED:
            cause = next(filter(None, map(first_error, groups)), "the reward was always None")
            raise TaskError(f"No episode of {MAX_BATCHES_UNSCORED} batches got a score: {cause}")

    def state(self) -> dict[str, Any]:
        learned = {"curriculum": self._curriculum.state()} if self._curriculum else {}
        return {"dealt": self._epochs.drawn, **learned}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._epochs.drawn = state["dealt"]
        if self._curriculum:
            self._curriculum.restore(state["curriculum"])


@dataclass(frozen=True)
class LiveSource:
    """Plays fresh episodes of the next problems."""

    player: Plays
    order: ProblemSampler
    group_size: int

    def next_groups(self, count: int) -> list[Group]:
        indices, seed = self.order.sample(count)
        problems = [self.order.problems[index] for index in indices]
        groups = self.player.play(problems, self.group_size, seed)
        self.order.update(indices, groups)
        return groups

    def state(self) -> dict[str, Any]:
        return self.order.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.order.restore(state)


class RecordedSource:
    """Gives ready-made groups, epoch after epoch."""

    def __init__(self, groups: Sequence[Group], seed: int) -> None:
        self._groups = groups
        self._epochs = EpochSampler([group.problem for group in groups], seed)

    def next_groups(self, count: int) -> list[Group]:
        return [self._groups[index] for index in self._epochs.sample(count)]

    def state(self) -> dict[str, Any]:
        return {"dealt": self._epochs.drawn}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._epochs.drawn = state["dealt"]
