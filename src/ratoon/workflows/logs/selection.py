"""Which trajectories are ready to train on, and why the others are not."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from ratoon.core.trajectories import archetype_name
from ratoon.store import Entry
from ratoon.workflows.settings.logs import LogsConfig

_UNDATED = datetime.min.replace(tzinfo=UTC)


@dataclass
class Window:
    """What became of the trajectories of one window and scenario."""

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
    """It holds captured calls. They need no peers here, as training groups them anew."""


def earliest_start(config: LogsConfig) -> datetime | None:
    """Where the look-back ends."""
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


def _window(entries: list[Entry], config: LogsConfig, since: datetime | None) -> Window:
    start = min((entry.start for entry in entries if entry.start), default=None)
    captured = entries[0].served_by is not None
    window = Window(entries[0].window_id, entries[0].scenario_id, start, captured=captured)
    for entry in sorted(entries, key=lambda entry: (captured and entry.start, entry.id)):
        if reason := _objection(entry, config, since):
            window.left_out[reason] += 1
        else:
            (window.evaluation if entry.is_evaluation else window.ready).append(entry.id)
    if len(window.ready) < config.min_agents and not captured:
        reason = f"in a group smaller than --min-agents {config.min_agents}"
        _leave_out(window, window.ready, reason)
    return window


def _objection(entry: Entry, config: LogsConfig, since: datetime | None) -> str | None:
    if not (entry.is_training_data or entry.is_evaluation):
        return "marked as not training data"
    if config.served_by is not None and entry.served_by != config.served_by:
        return f"not --served-by {config.served_by}"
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
    """Keep a window's scenarios together. An id says nothing of time, and only breaks ties."""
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
    """Take groups from the latest backwards, until one does not fit. Only calls may be cut."""
    total, reason = 0, f"beyond --max-trajectories {config.max_trajectories}"
    for window, ids in reversed(groups):
        total += len(ids)
        if (excess := total - config.max_trajectories) > 0:
            _leave_out(window, ids, reason, excess if window.captured else None)


def _leave_out(window: Window, ids: list[str], reason: str, first: int | None = None) -> None:
    window.left_out += Counter({reason: len(ids[:first])})
    del ids[:first]
