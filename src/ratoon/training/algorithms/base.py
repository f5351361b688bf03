"""The base classes of training algorithms."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ratoon.config.settings import Count, Positive, Settings
from ratoon.core.backend import Backend, Update
from ratoon.core.episodes import Group, GroupSource
from ratoon.tasks.builder import Signal

REFERENCE = "reference"
"""The version of the weights that a stage began with."""


@dataclass
class StepRecord:
    """What happened in one step, filled in as it goes."""

    groups: list[Group] = field(default_factory=list)
    metrics: dict[str, float | None] = field(default_factory=dict)
    updated: bool = False
    stop_reason: str | None = None
    """Set to end the stage early."""

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the time that the block takes to a phase's metric."""
        start, key = time.perf_counter(), f"seconds/{phase}"
        yield
        self.metrics[key] = (self.metrics.get(key) or 0.0) + time.perf_counter() - start


class Method(ABC):
    """Turns groups into weighted tokens, and has the backend learn from them."""

    def begin(self, backend: Backend) -> None:  # noqa: B027 - optional for subclasses
        """Prepare for a stage's first step. A resumed stage does not begin again."""

    @abstractmethod
    def step(
        self, backend: Backend, source: GroupSource, batch_size: int, update: Update
    ) -> StepRecord:
        """Draw a batch and learn from it."""

    def state(self) -> dict[str, Any]:
        """What `restore` needs, as JSON values."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027 - as above
        """Go on exactly as the method that gave this state would have."""


class Algorithm(Settings, Method):
    """A `Method` that ``--method`` can name. Its fields are its settings.

    One that is registered as NAME also gets ``NAME_steps``, ``NAME_batch_size`` and ``NAME_lr``.
    """

    learns_from: ClassVar[Signal]
    """Which groups it gets: demonstrations, pairs, or episodes for rewards or a teacher."""
    defaults: ClassVar[Mapping[str, float]] = {}
    """Its ``steps``, ``batch_size`` and ``lr``. Those left out are fitted to the data."""
    full_tuning_lr: ClassVar[float] = 1e-5
    """Its learning rate where all weights are trained."""
    cost: ClassVar[float] = 2.6
    """The time to train on a recorded token, in forward passes, for the duration estimate."""

    def billed_passes(self, *, played: bool) -> int:
        """How often a hosted backend reads each token of a played or a recorded group."""
        return 1

    def check(self) -> None:
        """Refuse settings that cannot go together."""


class PlayConfig(Settings):
    """How the task is played for training."""

    group_size: Count = 8
    """Episodes of each problem. GRPO compares them, so it needs at least 2."""
    temperature: Positive = 1.0
    """The temperature of answers drawn for training."""
    curriculum: bool = False
    """Draw mostly problems that are neither solved nor hopeless."""
    weight_sync_interval: Count = 1
    """Steps between updates of the weights that draw answers for training."""
