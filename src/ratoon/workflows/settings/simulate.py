"""The settings of `simulate`."""

from pathlib import Path
from typing import Annotated

from ratoon.core.task import Split
from ratoon.workflows.settings.base import Count
from ratoon.workflows.settings.logs import LogsConfig
from ratoon.workflows.settings.model import ModelConfig
from ratoon.workflows.settings.trading import MarketConfig, Repeatable


class _Simulation(MarketConfig):
    """Who plays, and for how long."""

    agent: Annotated[tuple[str, ...], Repeatable] = ()
    """wait, random, momentum, informed, a model or an adapter. Repeat it for more in one world."""
    episodes: Count = 100
    """How many worlds are played."""
    output: Path | None = None
    """A new folder for the trajectories. Without it, none are written."""
    split: Split = "train"
    """Whose scenarios are played. Held-out ones are marked, so that they are never trained on."""


class SimulateConfig(ModelConfig, LogsConfig, _Simulation):
    """The settings of `simulate`."""
