"""Trajectories from files, Ratoon's store or Babylon's table, chosen by one set of rules."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

from ratoon.core.errors import DataError
from ratoon.core.progress import Progress, no_progress
from ratoon.core.trajectories import Cohort, Trajectory
from ratoon.formats import Logged
from ratoon.store import BabylonTable, Entry, Store
from ratoon.workflows.logs.files import LogFiles
from ratoon.workflows.logs.selection import (
    Window,
    describe_reasons,
    earliest_start,
    left_out,
    select,
)
from ratoon.workflows.settings.logs import LogsConfig
from ratoon.workflows.setup.store import open_database

logger = logging.getLogger(__name__)

T = TypeVar("T")
Source = LogFiles | Store | BabylonTable


@dataclass(frozen=True)
class LoadedLogs:
    """The chosen trajectories. A cohort's are in the order of their ids, or if captured, times."""

    cohorts: tuple[Cohort, ...]
    """Ready to train on, oldest first."""
    evaluation: tuple[Cohort, ...]
    """Of the trajectories that are marked for evaluation, which must never be trained on."""
    left_out: Counter[str]
    """How many of the other trajectories each reason accounts for."""
    refused: tuple[str, ...]
    """What is wrong with each broken record. These have been logged as warnings."""
    captured: frozenset[str]
    """The ids of those that a server or a recorder captured."""


def load_cohorts(
    config: LogsConfig,
    progress: Progress = no_progress,
    *,
    only: Collection[str] = (),
    to_test: bool = False,
) -> LoadedLogs:
    """Load what the settings choose, and hold no other trajectory in memory.

    With ``min_agents=1``, a trajectory that has no peer is a cohort of its own. Given ``only``,
    all other ids are passed over, and these may be of any age. With ``to_test``, those marked for
    evaluation are enough.

    Raises:
        DataError: Fewer than ``min_trajectories`` are ready.
    """
    with closing(open_logs(config)) as source:
        windows, refused = survey(source, config, progress, only)
        if not (to_test and any(window.evaluation for window in windows)):
            _require_enough(windows, config, source.name)
        loaded = _load(source, {i for w in windows for i in w.ready + w.evaluation}, progress)

    def cohort(window: Window, ids: list[str]) -> Cohort:
        return Cohort(window.window_id, window.scenario_id, tuple(loaded[i] for i in ids))

    if reasons := left_out(windows):
        logger.info("Trajectories left out: %s.", describe_reasons(reasons))
    return LoadedLogs(
        cohorts=tuple(cohort(window, window.ready) for window in windows if window.ready),
        evaluation=tuple(cohort(w, w.evaluation) for w in windows if w.evaluation),
        left_out=reasons,
        refused=tuple(refused),
        captured=frozenset(i for window in windows if window.captured for i in window.ready),
    )


def stream_logs(
    config: LogsConfig, progress: Progress = no_progress
) -> Iterator[Logged | DataError]:
    """Yield every trajectory of the source once, and each broken record, choosing nothing."""
    with closing(open_logs(config)) as source:
        yield from _counted(source.read(), progress)


def open_logs(config: LogsConfig, *, must_exist: bool = True) -> Source:
    """The files if there are any, and otherwise the database. The caller closes it."""
    return LogFiles(config.data) if config.data else open_database(config, must_exist=must_exist)


def survey(
    source: Source, config: LogsConfig, progress: Progress, only: Collection[str] = ()
) -> tuple[list[Window], list[str]]:
    """The source's windows, oldest first, and what is wrong with each broken record."""
    since = None if only else earliest_start(config)
    entries, refused = [], []
    for item in _counted(_entries(source, since, only), progress):
        if isinstance(item, DataError):
            logger.warning("%s", item)
            refused.append(str(item))
        elif not only or item.id in only:
            entries.append(item)
    return select(entries, config, since), refused


def _entries(
    source: Source, since: datetime | None, only: Collection[str]
) -> Iterator[Entry | DataError]:
    if only and isinstance(source, BabylonTable):  # whose entries would read all rows' steps
        return (row if isinstance(row, DataError) else Entry.of(row) for row in source.read(only))
    return source.entries(since)


def _load(source: Source, ids: set[str], progress: Progress) -> Mapping[str, Trajectory]:
    loaded: dict[str, Trajectory] = {}
    for item in source.read(ids):
        # The survey has reported the broken ones, unless they are among the missing below.
        if isinstance(item, Logged):
            loaded[item.id] = item.trajectory
            progress("Loading trajectories", len(loaded), len(ids))
    if missing := ids - loaded.keys():
        problem = f"the trajectory {min(missing)!r} is damaged, or changed while it was being read"
        raise DataError(problem, source.name)
    return loaded


def _require_enough(windows: list[Window], config: LogsConfig, origin: str) -> None:
    if not windows:
        raise DataError("holds no trajectories; import some, or name logs with --data", origin)
    ready = sum(len(window.ready) for window in windows)
    if ready < config.min_trajectories:
        others = left_out(windows)
        others += Counter({"marked for evaluation": sum(len(w.evaluation) for w in windows)})
        problem = f"{ready} trajectories are ready, of at least {config.min_trajectories} needed"
        raise DataError(problem + (f"; {describe_reasons(others)}" if others else ""), origin)


def _counted(items: Iterable[T], progress: Progress) -> Iterator[T]:
    count = 0
    for count, item in enumerate(items, 1):
        if count % 100 == 0:
            progress("Reading logs", 0, 1, f"{count:,} read")
        yield item
    progress("Reading logs", 1, 1, f"{count:,} read")
