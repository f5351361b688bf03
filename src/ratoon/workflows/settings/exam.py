"""The settings of scoring a policy."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ratoon.workflows.settings.base import Positive
from ratoon.workflows.settings.logs import StoreConfig
from ratoon.workflows.settings.task import TaskConfig


class SuiteConfig(StoreConfig):
    """Which saved suite is scored, and where it is kept."""

    suite: str | None = None
    """A saved suite, whose problems, seed and scoring take the place of a task's."""


class ExamConfig(SuiteConfig, TaskConfig):
    """What a policy is scored on: a task with its flags, or a saved suite."""

    split: Literal["all", "test", "validation", "train"] = "all"
    """Score all of the data, or only one of the parts that training divides it into."""
    samples: Annotated[int, Field(ge=1, le=64)] = 1
    """Rollouts of each problem. With several, the temperature is by default 1."""


class EvalConfig(ExamConfig):
    """What is kept of an evaluation."""

    baseline: bool = False
    """Make this run the one that the suite's others are held against. By default the first is."""
    dump: Path | None = None
    """A new folder for the rollouts, and for supervised and preference data made of them."""
    dump_share: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The share of all rollouts that a dump samples."""
    success_at: float | None = None
    """The least score of a dump's successful rollouts. By default 0.7, or any profit."""
    failure_below: float | None = None
    """A dump's failed rollouts score below this. By default 0.3, or any loss."""
    pair_gap: Positive = 0.2
    """The least difference in score between the two sides of a dumped pair."""
