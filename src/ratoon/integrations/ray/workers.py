"""Playing problems in other processes, some batches ahead of the updates."""

import logging
import math
import tempfile
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.utils import logging as transformers_logging

from ratoon.backends.model import ModelSetup
from ratoon.backends.torch.backend import TorchBackend
from ratoon.core.episodes import Group, Problem
from ratoon.core.task import EventLoop
from ratoon.integrations.ray.cluster import PackedTask
from ratoon.integrations.ray.learners import Replica
from ratoon.integrations.ray.pool import ActorPool
from ratoon.integrations.ray.spread import Part, Report, digest
from ratoon.rewards import trl
from ratoon.rollout.player import Player, seeded
from ratoon.rollout.sources import ProblemSampler
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.settings import TrainConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A worker's part of a batch."""

    grpo: Grpo
    problems: Sequence[Problem]
    seed: int
    start: int
    """The place of the first problem in its batch."""
    updates: int
    """Those that the weights have had."""
    now: trl.Clock


@dataclass
class Worker:
    """The state of one rollout process. The player samples from the backend."""

    backend: TorchBackend
    player: Player
    updates: int | None = None

    def play(self, job: Job, weights: NDArray[np.float32]) -> tuple[Report, bytes]:
        if job.updates != self.updates:
            self.backend.assign(torch.tensor(weights, device=self.backend.device))
            self.updates = job.updates
        with trl.at(job.now):
            problems = seeded(job.problems, job.seed, job.start)
            groups = self.player.play_seeded(problems, job.grpo.group_size)
        return digest(job.grpo, groups, self.player.task.warnings)


class Workers:
    """Shares out each batch among a pool, to be played with the weights of a given update.

    The last ``kept`` of those are frozen versions of the backend, so a checkpoint holds them, and a
    resumed run plays the batches that were in flight just as they would have been.
    """

    def __init__(
        self, backend: TorchBackend, pool: ActorPool[Worker], grpo: Grpo, kept: int
    ) -> None:
        self._grpo = grpo
        self._backend = backend
        self._pool = pool
        self._kept = kept
        self._shared: dict[str, tuple[int, object]] = {}
        self._warned: set[str] = set()

    def keep(self, updates: int) -> None:
        self._backend.freeze(self._version(updates))

    def start(
        self, problems: Sequence[Problem], seed: int, updates: int
    ) -> Callable[[], list[Group]]:
        version = self._version(updates)
        if version not in self._shared or self._shared[version][0] != updates:
            weights = self._backend.weights(version).cpu().numpy()  # Ray stores it without pickling
            self._shared[version] = updates, self._pool.share(weights)
        size, waits = math.ceil(len(problems) / self._pool.size), []
        for at in range(0, len(problems), size):
            job = Job(self._grpo, problems[at : at + size], seed, at, updates, trl.clock())
            start = partial(self._pool.start, Worker.play, job, self._shared[version][1])
            waits.append((job, start, start()))
        return lambda: [
            group for job, start, wait in waits for group in self._groups(job, Part(*wait(), start))
        ]

    def _groups(self, job: Job, part: Part) -> list[Group]:
        for warning in sorted(set(part.report.warnings) - self._warned):
            logger.warning("In a rollout worker: %s", warning)
        self._warned.update(part.report.warnings)
        return part.groups(job.problems)

    def _version(self, updates: int) -> str:
        return f"sampler-{updates % self._kept}"


class PlaysAhead(Protocol):
    """Plays asynchronously. Weights are identified by their number of updates."""

    def keep(self, updates: int) -> None:
        """Remember the present weights under this number."""

    def start(
        self, problems: Sequence[Problem], seed: int, updates: int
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
            batch.wait = self.player.start(problems, batch.seed, batch.updates)
        return batch.wait

    def _collect(self, batch: _Batch) -> list[Group]:
        groups = self._start(batch)()
        self.order.update(batch.indices, groups)
        return [replace(group, staleness=self.clock.updates - batch.updates) for group in groups]


@dataclass(frozen=True)
class Blueprint:
    """What another process needs to load the run's model."""

    config: TrainConfig
    threads: int | None
    """``None`` where Ray is to decide."""
    checkpoint: Mapping[str, bytes]
    """The files of a resumed run's adapter, which may adapt other layers than the settings do."""

    def learner(self) -> Replica:
        return Replica(self._backend(ModelSetup(self.config)))

    def worker(self, packed: PackedTask) -> Worker:
        task, model = packed.unpack(), ModelSetup(self.config)
        backend = self._backend(model)
        return Worker(
            backend, Player.of(model, task, backend, self.config.temperature, EventLoop())
        )

    def _backend(self, model: ModelSetup[TrainConfig]) -> TorchBackend:
        transformers_logging.disable_progress_bar()
        if self.threads:
            torch.set_num_threads(self.threads)
        backend = model.load(model.config)
        assert isinstance(backend, TorchBackend)
        if self.checkpoint:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in self.checkpoint.items():
                    Path(folder, name).write_bytes(content)
                backend.adapt_layers_of(Path(folder))
        return backend
