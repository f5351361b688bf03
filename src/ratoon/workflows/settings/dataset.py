"""The settings of `write_dataset`, apart from it so that the command's help loads quickly."""

from pathlib import Path
from typing import Literal

from ratoon.workflows.settings.base import Count
from ratoon.workflows.settings.logs import CallsConfig, LogsConfig, ScoringConfig

DatasetFormat = Literal["chat", "csv", "preference", "calls", "trajectories"]


class DatasetConfig(ScoringConfig, CallsConfig, LogsConfig):
    """What is written."""

    min_agents: Count = 1
    """Leave out a window's scenario if fewer agents played it."""
    format: DatasetFormat = "chat"
    """What a row is. trajectories exports every record as it was logged."""
    output: Path | None = None
    """The file to write. It is Parquet if it ends in .parquet, and gzipped if it ends in .gz."""
    overwrite: bool = False
    """Replace that file if it exists."""
    min_score: float | None = None
    """Leave out trajectories, or preferred answers, whose score from 0 to 1 is below this."""
