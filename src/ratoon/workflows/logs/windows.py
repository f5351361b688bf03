"""Listing what is ready to train on."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ratoon.core.progress import Progress, no_progress
from ratoon.workflows.logs.reading import open_logs, survey
from ratoon.workflows.logs.selection import Window, left_out
from ratoon.workflows.settings.layers import overlay, validate
from ratoon.workflows.settings.logs import LogsConfig


@dataclass(frozen=True)
class WindowsResult:
    """Every window and scenario of a source, oldest first."""

    source: str
    windows: tuple[Window, ...]
    min_trajectories: int
    refused: tuple[str, ...]

    @property
    def ready(self) -> int:
        """How many trajectories would be trained on."""
        return sum(len(window.ready) for window in self.windows)

    @property
    def evaluation(self) -> int:
        """How many are kept for evaluation."""
        return sum(len(window.evaluation) for window in self.windows)

    @property
    def left_out(self) -> Counter[str]:
        """How many of the rest each reason accounts for."""
        return left_out(self.windows)

    @property
    def enough(self) -> bool:
        """Whether training can start."""
        return self.ready >= self.min_trajectories

    def summary(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "ready": self.ready,
            "evaluation": self.evaluation,
            "left_out": self.left_out,
            "refused": self.refused,
            "enough": self.enough,
            "windows": [
                {
                    "window_id": window.window_id,
                    "scenario_id": window.scenario_id,
                    "start": window.start and window.start.isoformat(),
                    "ready": len(window.ready),
                    "evaluation": len(window.evaluation),
                    "left_out": window.left_out,
                }
                for window in self.windows
            ],
        }


def windows(*, progress: Progress = no_progress, **settings: Any) -> WindowsResult:
    """List what is ready to train on, and why the rest is not.

    Args:
        progress: Hears how far the work has come.
        **settings: Those of `LogsConfig`.

    Example:
        >>> ratoon.windows(data="logs", min_agents=4).ready
    """
    config = validate(LogsConfig, overlay(settings))
    with closing(open_logs(config)) as source:
        found, refused = survey(source, config, progress)
    return WindowsResult(source.name, tuple(found), config.min_trajectories, tuple(refused))
