"""What the loop needs from a way of learning."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ratoon.core.backend import Backend, Update
from ratoon.core.episodes import Group
from ratoon.core.source import GroupSource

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
