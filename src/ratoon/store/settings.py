"""Where the store is, and which of the logs are used."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from ratoon.config.settings import Count, Mark, Positive, Repeatable, Settings

Name = Annotated[str, Field(min_length=1, max_length=256)]
Days = Annotated[float, Field(gt=0, le=36_500)]


class StoreConfig(Settings):
    """Where trajectories are kept."""

    database_url: Annotated[str | None, Mark.SECRET, Mark.MAY_CHANGE] = None
    """Ratoon's store, or the database that agents log to. By default DATABASE_URL, or a file in
    ./.ratoon."""


class LogsConfig(StoreConfig):
    """Which trajectories are used."""

    data: Path | None = None
    """A file or folder of logs, in place of the store."""
    lookback_hours: Positive | None = None
    """Use only trajectories that began this recently. By default all."""
    min_actions: Count = 1
    """Leave out trajectories with fewer steps."""
    min_agents: Count = 2
    """Leave out a window's scenario if it has fewer trajectories to compare."""
    min_trajectories: Count = 1
    """Stop with an error if fewer trajectories are ready."""
    max_trajectories: Count = 5000
    """Use at most this many, from the latest windows."""
    logged_archetype: str | None = None
    """Use only trajectories that were recorded with this archetype."""
    served_by: str | None = None
    """Use only the calls that were captured under this name in the registry."""
    unrewarded: bool = False
    """Use captured calls that have no reward as well, for a judge or fresh answers to score."""


class CallsConfig(Settings):
    """Which of a trajectory's calls become examples."""

    max_steps: Count | None = None
    """Use at most this many steps of a trajectory, from its end."""
    purpose: tuple[str, ...] = ()
    """Use only calls with this purpose, such as action. May be repeated."""
    render_steps: bool = False
    """Make up a call from the state and action of a step that has none."""
    think: bool = False
    """Put a call's recorded reasoning before its answer, in a think block."""


class RegistryConfig(StoreConfig):
    """Which of the registry's models is meant."""

    name: Name = "default"
    """The model's name in the registry."""


class RecorderConfig(RegistryConfig):
    """The settings of a `Recorder`."""

    window_minutes: Annotated[float, Field(ge=1 / 60, le=527_040)] = 60
    """The length of the window that a call falls into, unless its episode names one."""
    retention_days: Days | None = None
    """Delete the calls captured under this name once they are this old. By default never."""


class ForgetConfig(StoreConfig):
    """What is forgotten."""

    user: Annotated[tuple[Name, ...], Field(min_length=1), Repeatable] = ()
    """The user of captured calls, or the user or agent id of imported logs. May be repeated."""
    older_than_days: Days | None = None
    """Only trajectories that began longer ago than this."""
    runs: Path = Path("runs")
    """A folder of runs to search as well as those that the store names."""
    vacuum: bool = True
    """Rewrite a SQLite file, so that no scrap of them is left. A server's calls wait meanwhile."""
