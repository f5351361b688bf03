"""Playing problems in other processes, some batches ahead of the updates."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol

import torch
from transformers.utils import logging as transformers_logging

from ratoon.backends.model import ModelSetup
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.learner import Arrays
from ratoon.core.episodes import Group, Problem
from ratoon.core.task import EventLoop
from ratoon.integrations.ray.cluster import PackedTask
from ratoon.integrations.ray.learners import Replica
from ratoon.rewards import trl
from ratoon.rollout.player import Player, seeded
from ratoon.rollout.sources import ProblemSampler
from ratoon.training.settings import TrainConfig

if TYPE_CHECKING:
    from ratoon.integrations.ray.pool import ActorPool

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Worker:
    """The state of one rollout process. The player samples from the replica."""

    replica: Replica
    player: Player

    def play(
        self, stamp: int, weights: Arrays, problems: Sequence[Problem], size: int, now: trl.Clock
    ) -> tuple[list[Group], Sequence[str]]:
        """The groups of problems that have their seeds, and the task's warnings."""
        self.replica.take(stamp, weights)
        with trl.at(now):
            return self.player.play_seeded(problems, size), tuple(self.player.task.warnings)


class Workers:
    """Shares out each batch among a pool, to be played with the weights of a given update.

    The last ``kept`` of those are frozen versions of the backend, so a checkpoint holds them, and a
    resumed run plays the batches that were in flight just as they would have been.
    """

    def __init__(self, backend: TorchBackend, pool: "ActorPool[Worker]", kept: int) -> None:
        self._backend = backend
        self._pool = pool
        self._kept = kept
        self._shared: dict[str, tuple[int, object]] = {}
        self._warned: set[str] = set()

    def keep(self, updates: int) -> None:
        self._backend.freeze(self._version(updates))

    def start(
        self, problems: Sequence[Problem], group_size: int, seed: int, updates: int
    ) -> Callable[[], list[Group]]:
        version = self._version(updates)
        if version not in self._shared or self._shared[version][0] != updates:
            self._shared[version] = updates, self._pool.share(self._backend.weights(version))
        batch = seeded(problems, seed)
        size = math.ceil(len(batch) / self._pool.size)
        jobs = [
            self._pool.start(
                Worker.play, *self._shared[version], batch[at : at + size], group_size, trl.clock()
            )
            for at in range(0, len(batch), size)
        ]
        return lambda: [group for wait in jobs for group in self._collected(*wait())]

    def _collected(self, groups: list[Group], warnings: Sequence[str]) -> list[Group]:
        for warning in sorted(set(warnings) - self._warned):
            logger.warning("In a rollout worker: %s", warning)
        self._warned.update(warnings)
        return groups

    def _version(self, updates: int) -> str:
        return f"sampler-{updates % self._kept}"


class PlaysAhead(Protocol):
    """Plays asynchronously. Weights are identified by their number of updates."""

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
class _Batch:
    indices: list[int]
    seed: int
    updates: int
    wait: Callable[[], list[Group]] | None = None


@dataclass(kw_only=True)
class AheadSource:
    """Keeps ``max_staleness`` batches playing while the trainer learns from the current one.

    Each step takes the oldest batch and schedules a new one with the step's starting weights. So
    staleness is bounded, and which weights play a batch never depends on timing.
    """

    player: PlaysAhead
    order: ProblemSampler
    clock: Clock
    group_size: int
    batch_size: int
    steps: int
    """The stage's length. Batches beyond it are scheduled, for a longer resume, but not played."""
    max_staleness: int

    def __post_init__(self) -> None:
        self._batches: deque[_Batch] = deque()

    def next_groups(self, count: int) -> list[Group]:
        self.player.keep(self.clock.updates)
        if count != self.batch_size:  # in place of tied groups, which nobody could foresee
            return self._collect(self._schedule(count))
        while len(self._batches) <= self.max_staleness:
            self._batches.append(self._schedule(count))
        for batch in islice(self._batches, self.steps - self.clock.stage_step):
            self._start(batch)
        return self._collect(self._batches.popleft())

    def state(self) -> dict[str, Any]:
        ahead = [[batch.indices, batch.seed, batch.updates] for batch in self._batches]
        return self.order.state() | {"ahead": ahead}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.order.restore(state)
        # A run that had no workers before its resume has nothing ahead.
        self._batches = deque(_Batch(*batch) for batch in state.get("ahead", ()))

    def _schedule(self, count: int) -> _Batch:
        return _Batch(*self.order.sample(count), self.clock.updates)

    def _start(self, batch: _Batch) -> Callable[[], list[Group]]:
        if not batch.wait:
            problems = [self.order.problems[index] for index in batch.indices]
            batch.wait = self.player.start(problems, self.group_size, batch.seed, batch.updates)
        return batch.wait

    def _collect(self, batch: _Batch) -> list[Group]:
        groups = self._start(batch)()
        self.order.update(batch.indices, groups)
        return [replace(group, staleness=self.clock.updates - batch.updates) for group in groups]


def build_learner(config: TrainConfig, threads: int | None) -> Replica:
    """``threads`` is ``None`` where Ray is to decide."""
    return _replica(ModelSetup(config), threads)


def build_worker(config: TrainConfig, threads: int | None, packed: PackedTask) -> Worker:
    task, model = packed.unpack(), ModelSetup(config)
    replica = _replica(model, threads)
    return Worker(replica, Player.of(model, task, replica.backend, config.temperature, EventLoop()))


def _replica(model: ModelSetup[TrainConfig], threads: int | None) -> Replica:
    transformers_logging.disable_progress_bar()
    if threads:
        torch.set_num_threads(threads)
    backend = model.load(model.config)
    assert isinstance(backend, TorchBackend)
    return Replica(backend)
