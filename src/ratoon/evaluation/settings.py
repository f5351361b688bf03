"""The settings of scoring a policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ratoon.config.settings import Count, Mark, Needs, NotTaken, Positive, Settings, Share
from ratoon.tasks.settings import TaskConfig


class SuiteConfig(Settings):
    """Which saved suite is scored, and where it is kept."""

    suite: str | None = None
    """A saved suite, whose problems, seed and scoring take the place of a task's."""


class EvalSetConfig(SuiteConfig, TaskConfig):
    """What a policy is scored on: a task with its flags, or a saved suite."""

    split: Literal["all", "test", "validation", "train"] = "all"
    """Score all of the data, or only one of the parts that training divides it into."""
    samples: Annotated[int, Field(ge=1, le=64)] = 1
    """Rollouts of each problem. With several, the temperature is by default 1."""

    @staticmethod
    def data_split(settings: Mapping[str, Any]) -> str:
        is_whole = settings.get("split", "all") == "all" and "eval_data" not in settings
        return "test" if is_whole else "train"


class EvalConfig(EvalSetConfig):
    """What is kept of an evaluation."""

    baseline: Annotated[bool, Needs("suite")] = False
    """Make this run the one that the suite's others are held against. By default the first is."""
    dump: Path | None = None
    """A new folder for the rollouts, and for supervised and preference data made of them."""
    dump_share: Annotated[Share, Needs("dump")] = 0.1
    """The share of all rollouts that a dump samples."""
    success_at: Annotated[float | None, Needs("dump")] = None
    """The least score of a dump's successful rollouts. By default 0.7, or any profit."""
    failure_below: Annotated[float | None, Needs("dump")] = None
    """A dump's failed rollouts score below this. By default 0.3, or any loss."""
    pair_gap: Annotated[Positive, Needs("dump")] = 0.2
    """The least difference in score between the two sides of a dumped pair."""


class CompareConfig(EvalSetConfig):
    """What the two sides are compared on, and how an endpoint is asked."""

    adapter: Annotated[Path | None, NotTaken("give an adapter's folder as A or B")] = None
    model: str | None = None
    """The base model of the sides that are adapters. By default the one that each names."""
    concurrency: Count = 4
    """Requests that an endpoint gets at once."""


POLICY = EvalSetConfig.marked(Mark.POLICY)
"""The settings of the model under test."""
FIXED = EvalSetConfig.model_fields.keys() - {*POLICY, "suite", "database_url"}
"""The settings that a saved suite decides."""
