"""The settings of `promote` and `watch`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from ratoon.config.settings import Count, NotTaken, Repeatable
from ratoon.evaluation.settings import EvalSetConfig, SuiteConfig
from ratoon.serve.settings import AgreementConfig
from ratoon.store.settings import RegistryConfig
from ratoon.tasks.builder import TaskName
from ratoon.training.settings import TrainConfig

_FROM_LIVE = NotTaken("each round trains on from the live version. Promote yours first")


class GateConfig(RegistryConfig):
    """What a candidate must not break, and what it becomes if it passes."""

    guard: Annotated[tuple[str, ...], Repeatable] = ()
    """A saved suite on which the candidate must not be measurably worse. May be repeated."""
    max_format_drop: Annotated[float, Field(ge=0, le=1)] = 0.02
    """How far the share of replies in the task's format, or of those with a score, may fall."""
    canary: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Start a canary with this share of the users, in place of going live at once. By default 0.1
    if the test drew no answers."""


class PromoteConfig(EvalSetConfig, GateConfig):
    """The settings of `promote`."""

    adapter: Annotated[Path | None, NotTaken("the candidate is the first argument")] = None


class WatchConfig(GateConfig, SuiteConfig, TrainConfig, AgreementConfig):
    """When a round begins, and what it trains and is tested on."""

    adapter: Annotated[Path | None, _FROM_LIVE] = None
    reset_adapter: Annotated[bool, _FROM_LIVE] = False
    lora: Annotated[bool, NotTaken("the registry keeps only adapters")] = True
    task: TaskName = "logs"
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
