"""The settings of `watch`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from ratoon.workflows.settings.base import Count
from ratoon.workflows.settings.exam import SuiteConfig
from ratoon.workflows.settings.registry import GateConfig
from ratoon.workflows.settings.train import TrainConfig


class WatchConfig(GateConfig, SuiteConfig, TrainConfig):
    """When a round begins, and what it trains and is tested on."""

    UNLISTED = ("adapter", "reset_adapter", "lora")

    task: str | None = "logs"
    """logs tests on the latest of a round's data. trading or file.py:name tests in that world."""
    suite: str | None = None
    """A saved suite on which a candidate must be better, in place of the run's own test."""
    archetype: str | None = None
    """Score by this role's aim. Several, with commas between them, or all, get a model each."""
    output: Path | None = None
    """The folder that each round's run is put in. By default ./runs."""
    min_trajectories: Count = 300
    """Begin a round once this many new trajectories are ready."""
    max_trajectories: Count = 5000
    """Give a round at most this many, from the oldest windows. The others wait for the next."""

    quiet_minutes: Annotated[float, Field(ge=0, le=527_040)] = 10
    """A window is closed once none of its trajectories has begun for this long."""
    poll_seconds: Annotated[float, Field(gt=0, le=86_400)] = 60
    """How long to wait before looking for new windows again."""
    carry_over: bool = False
    """After an inconclusive round, train on its data again, together with the next round's."""
