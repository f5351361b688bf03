"""Trajectories from files or a database, and which of them are ready to train on."""

import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, is_dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TypeVar

from ratoon.core.errors import DataError
from ratoon.core.progress import Progress, no_progress
from ratoon.core.trajectories import Cohort, Trajectory, archetype_name
from ratoon.formats import Logged, read_trajectories
from ratoon.store.foreign import ForeignTable
from ratoon.store.records import GATE_SUFFIX, KIND_INFIX, Entry
from ratoon.store.settings import LogsConfig
from ratoon.store.store import Store, open_database

logger = logging.getLogger(__name__)

CORRECTED = "corrected, or kept for a test"

_UNDATED = datetime.min.replace(tzinfo=UTC)
_TOO_FEW_PEERS = "in a group smaller than --min-agents"

T = TypeVar("T")


class Seen:
    """Detects duplicates and conflicts without a store, by hashing each id's first record."""

    def __init__(self) -> None:
        self._firsts: dict[str, tuple[bytes, str]] = {}

    def is_new(self, logged: Logged) -> bool:
        """Whether this is the first with its id. Raises `DataError` if that one differed."""
        text = json.dumps(logged.trajectory, sort_keys=True, default=_plain)
        digest = hashlib.sha256(text.encode()).digest()
        if logged.id not in self._firsts:
            self._firsts[logged.id] = digest, logged.origin
            return True
        first, origin = self._firsts[logged.id]
        if digest != first:
            raise conflict(logged, f"the record at {origin}")
        return False


def conflict(logged: Logged, other: str, field: str = "") -> DataError:
    """The error for a record whose id is already used by different content."""
    problem = f"conflict: {other} has the id {logged.id!r} and other content"
    return DataError(problem, logged.origin, field)


def existing(path: Path) -> Path:
    """Stop at a mistyped path before any work is done."""
    if not path.exists():
        raise DataError("no such file or folder", str(path))
    return path


class LogFiles:
    """Log files read like a store. Each use reads them again, to save memory."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = existing(path)

    def entries(self, since: datetime | None = None) -> Iterator[Entry | DataError]:
        return (item if isinstance(item, DataError) else Entry.of(item) for item in self.read())

    def read(self, ids: Collection[str] | None = None) -> Iterator[Logged | DataError]:
        def is_wanted(logged: Logged) -> bool:
            return ids is None or logged.id in ids

        seen, duplicates = Seen(), 0
        for item in read_trajectories([self._path]):
            try:
                if isinstance(item, DataError) or (is_wanted(item) and seen.is_new(item)):
                    yield item
                else:
                    duplicates += 1
            except DataError as error:
                yield error
        if duplicates and ids is None:
            logger.info("Records left out as duplicates, by their id or digest: %d.", duplicates)

    def close(self) -> None:
        """Nothing stays open between uses."""


def _plain(value: object) -> object:
    return vars(value) if is_dataclass(value) else str(value)


@dataclass
class Window:
    """The trajectories of one window and scenario, split into ready, evaluation and left out."""

    window_id: str
    scenario_id: str | None
    start: datetime | None = None
    """When the first of them began."""
    ready: list[str] = field(default_factory=list)
    """The ids to train on, in order. Captured calls are in the order of their times."""
    evaluation: list[str] = field(default_factory=list)
    """The ids to score on and never train on."""
    left_out: Counter[str] = field(default_factory=Counter)
    """How many of the rest each reason accounts for."""
    captured: bool = False
    """Whether it holds captured calls. Training regroups these, so ``min_agents`` does not
    apply."""


def earliest_start(config: LogsConfig) -> datetime | None:
    """The earliest start time that ``lookback_hours`` allows."""
    if config.lookback_hours is None:
        return None
    now = datetime.now(UTC)
    hours = min(config.lookback_hours, (now - _UNDATED) // timedelta(hours=1))
    return now - timedelta(hours=hours)


def select(entries: Iterable[Entry], config: LogsConfig, since: datetime | None) -> list[Window]:
    """Sort entries into windows, oldest first. The order of the entries does not matter."""
    grouped: dict[tuple[str, str | None, bool], list[Entry]] = defaultdict(list)
    for entry in entries:
        grouped[entry.window_id, entry.scenario_id, entry.served_by is None].append(entry)
    windows = _by_time([_window(members, config, since) for members in grouped.values()])
    _keep_latest([(window, window.ready) for window in windows], config)
    _keep_latest([(window, window.evaluation) for window in windows], config)
    return windows


def left_out(windows: Iterable[Window]) -> Counter[str]:
    """How many trajectories each reason accounts for, over all windows."""
    return sum((window.left_out for window in windows), Counter())


def describe_reasons(reasons: Counter[str]) -> str:
    """For example, "3 older than --lookback-hours 72, 1 marked as not training data"."""
    return ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())


def advice_on(reasons: Counter[str]) -> str:
    """What to do if too few are ready because they have no peers, or else nothing."""
    if not any(reason.startswith(_TOO_FEW_PEERS) for reason in reasons):
        return ""
    return (
        "To use those without peers, give --min-agents 1. Training imitates them with --method sft."
    )


def _window(entries: list[Entry], config: LogsConfig, since: datetime | None) -> Window:
    start = min((entry.start for entry in entries if entry.start), default=None)
    captured = entries[0].served_by is not None
    window = Window(entries[0].window_id, entries[0].scenario_id, start, captured=captured)
    for entry in sorted(entries, key=lambda entry: (captured and entry.start, entry.id)):
        if reason := _exclusion_reason(entry, config, since):
            window.left_out[reason] += 1
        else:
            (window.evaluation if entry.is_evaluation else window.ready).append(entry.id)
    if len(window.ready) < config.min_agents and not captured:
        _leave_out(window, window.ready, f"{_TOO_FEW_PEERS} {config.min_agents}")
    return window


def _exclusion_reason(entry: Entry, config: LogsConfig, since: datetime | None) -> str | None:
    if entry.is_unfinished:
        return "still being recorded"
    if not (entry.is_training_data or entry.is_evaluation):
        return "marked as not training data"
    if entry.is_corrected:
        return CORRECTED
    if KIND_INFIX in (entry.served_by or ""):
        return "answered locally, in place of the upstream"
    if config.served_by is not None and entry.served_by != config.served_by:
        return f"not --served-by {config.served_by}"
    if config.served_by is None and (entry.served_by or "").endswith(GATE_SUFFIX):
        return f"answered by a gate, without --served-by {entry.served_by}"
    if entry.awaits_reward and not config.unrewarded:
        return "awaiting a reward, or --unrewarded"
    if since and not entry.start:
        return "without a start time for --lookback-hours"
    if since and entry.start and entry.start < since:
        return f"older than --lookback-hours {config.lookback_hours:g}"
    if entry.step_count < config.min_actions:
        return f"shorter than --min-actions {config.min_actions}"
    wanted = archetype_name(config.logged_archetype or "")
    if wanted and wanted != (entry.archetype or "default"):
        return f"not of --logged-archetype {wanted}"
    return None


def _by_time(windows: list[Window]) -> list[Window]:
    """Sort windows by start time, keeping a window's scenarios together. Ids only break ties."""
    began: dict[str, datetime] = {}
    for window in windows:
        if window.start:
            began[window.window_id] = min(window.start, began.get(window.window_id, window.start))
    return sorted(
        windows,
        key=lambda w: (
            began.get(w.window_id, _UNDATED),
            w.window_id,
            w.start or _UNDATED,
            w.scenario_id or "",
            w.captured,
        ),
    )


def _keep_latest(groups: list[tuple[Window, list[str]]], config: LogsConfig) -> None:
    """Keep the latest groups within ``max_trajectories``. Only captured groups may be split."""
    total, reason = 0, f"beyond --max-trajectories {config.max_trajectories}"
    for window, ids in reversed(groups):
        total += len(ids)
        if (excess := total - config.max_trajectories) > 0:
            _leave_out(window, ids, reason, excess if window.captured else None)


def _leave_out(window: Window, ids: list[str], reason: str, first: int | None = None) -> None:
    window.left_out += Counter({reason: len(ids[:first])})
    del ids[:first]


Source = LogFiles | Store | ForeignTable


@dataclass(frozen=True)
class LoadedLogs:
    """The selected trajectories. Each cohort is ordered by id, or by time if it was captured."""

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
    """Load the trajectories that the settings select, holding no others in memory.

    With ``min_agents=1``, a lone trajectory is a cohort of its own. ``only`` restricts the ids, and
    lifts the limit on age. With ``to_test``, ``min_trajectories`` is waived if any trajectory is
    marked for evaluation.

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
        elif not only:
            entries.append(item)
        elif item.id in only:  # a correction must not change the data of a run that has begun
            entries.append(item._replace(is_corrected=False))
    return select(entries, config, since), refused


def _entries(
    source: Source, since: datetime | None, only: Collection[str]
) -> Iterator[Entry | DataError]:
    if only and isinstance(source, ForeignTable):  # which has no cheap index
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
        are = "trajectory is" if ready == 1 else "trajectories are"
        problem = f"{ready} {are} ready, of at least {config.min_trajectories} needed"
        problem += f"; {describe_reasons(others)}" if others else ""
        raise DataError(
            f"{problem}. {advice}" if (advice := advice_on(others)) else problem, origin
        )


def _counted(items: Iterable[T], progress: Progress) -> Iterator[T]:
    count = 0
    for count, item in enumerate(items, 1):
        if count % 100 == 0:
            progress("Reading logs", 0, 1, f"{count:,} read")
        yield item
    progress("Reading logs", 1, 1, f"{count:,} read")
