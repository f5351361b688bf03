"""The trajectories that no round has used yet, and whether they are enough for one."""

import logging
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from ratoon.continual.settings import WatchConfig
from ratoon.core.errors import DataError
from ratoon.store.records import Entry
from ratoon.store.selection import (
    Source,
    Window,
    describe_reasons,
    earliest_start,
    left_out,
    select,
)
from ratoon.tasks.logs.builder import chosen_calls
from ratoon.tokens import Renderer

logger = logging.getLogger(__name__)


@dataclass
class Batch:
    """What a round would take: the oldest of the new trajectories in closed windows."""

    ready: int
    """How many there are to train on, whether or not all fit."""
    left_out: Counter[str]
    ids: list[str] = field(default_factory=list)
    windows: list[str] = field(default_factory=list)
    is_full: bool = False
    """Whether the batch has reached ``max_trajectories``, so waiting would add nothing."""

    def shortfall(self, needed: int) -> str:
        others = f"; {describe_reasons(self.left_out)}" if self.left_out else ""
        are = "trajectory is" if self.ready == 1 else "trajectories are"
        return f"{self.ready} new {are} ready, of {needed} needed{others}."


class Inbox:
    """One model's view of the logs: the calls captured under its name, and all that was imported.

    Args:
        source: The logs, which are only read.
        config: The model's settings.
        polled: It is read again and again, so a window that has grown meanwhile counts as open.
            That catches an import under way, whose trajectories began long ago.

    Attributes:
        refused: What is wrong with each broken record. Each is logged once.
    """

    def __init__(self, source: Source, config: WatchConfig, *, polled: bool) -> None:
        self._source, self._config, self._polled = source, config, polled
        self._sizes: Counter[str] = Counter()
        self.refused: set[str] = set()

    def batch(self, claimed: Collection[str]) -> Batch:
        """Look through the logs for what is not yet claimed."""
        config, since = self._config, earliest_start(self._config)
        elsewhere = Counter[str]()
        entries = list(self._entries(since, elsewhere))
        others = Counter[str]() if entries else elsewhere  # which shows up a mistyped name
        still_open = self._open_windows(entries)
        # A logged group is compared as a whole, once. Captured calls stand alone, so one that
        # is rewarded late can join a later round.
        used = {_group(e) for e in entries if e.id in claimed and e.served_by is None}
        new = []
        for entry in (entry for entry in entries if entry.id not in claimed):
            if entry.served_by is None and _group(entry) in used:
                others["of a window that a round has used"] += 1
            elif entry.window_id in still_open:
                others[still_open[entry.window_id]] += 1
            else:
                new.append(entry)
        windows = select(new, config.model_copy(update={"max_trajectories": sys.maxsize}), since)
        batch = Batch(sum(len(window.ready) for window in windows), others + left_out(windows))
        _fill(batch, windows, config.max_trajectories)
        return batch

    def sound(self, ids: Collection[str], renderer: Renderer) -> set[str]:
        """The ids that can be read and rendered, so that a bad record cannot fail a round."""
        calls_of, kept = chosen_calls(self._config), set()
        for item in self._source.read(set(ids)):
            if isinstance(item, DataError):
                self._refuse(item)
                continue
            try:
                for call in calls_of(item.trajectory):
                    renderer.turn(call.chat)
            except DataError as error:
                self._refuse(DataError(error.problem, item.origin, error.field))
            else:
                kept.add(item.id)
        return kept

    def are_captured(self, ids: Collection[str]) -> bool:
        """Whether all of these are served calls, and none was imported."""
        entries = self._entries(earliest_start(self._config), Counter())
        return all(entry.served_by for entry in entries if entry.id in ids)

    def _entries(self, since: datetime | None, others: Counter[str]) -> Iterator[Entry]:
        """Yield this model's entries, and count other models' calls in ``others``."""
        name = self._config.served_by or self._config.name
        for entry in self._source.entries(since):
            if isinstance(entry, DataError):
                self._refuse(entry)
            elif entry.served_by in (None, name):
                yield entry
            else:
                others[f"captured under --name {entry.served_by}"] += 1

    def _open_windows(self, entries: Sequence[Entry]) -> dict[str, str]:
        """The ids of the windows that are still open, each with the reason."""
        config = self._config
        quiet_since = datetime.now(UTC) - timedelta(minutes=config.quiet_minutes)
        busy = {entry.window_id for entry in entries if entry.start and entry.start > quiet_since}
        before, self._sizes = self._sizes, Counter(entry.window_id for entry in entries)
        grown = self._sizes - before if self._polled else ()
        growing = f"in a window that must not grow for --poll-seconds {config.poll_seconds:g}"
        active = f"in a window that was active within --quiet-minutes {config.quiet_minutes:g}"
        return dict.fromkeys(grown, growing) | dict.fromkeys(busy, active)

    def _refuse(self, error: DataError) -> None:
        if str(error) not in self.refused:
            self.refused.add(str(error))
            logger.warning("%s", error)


def _group(entry: Entry) -> tuple[str, str | None]:
    return entry.window_id, entry.scenario_id


def _fill(batch: Batch, windows: Sequence[Window], limit: int) -> None:
    """Add windows up to ``limit``. Imported groups are never split, so the first may exceed it."""
    for window in windows:
        members, room = window.ready + window.evaluation, limit - len(batch.ids)
        batch.is_full = len(members) >= room
        if window.captured:
            members = members[:room]
        elif len(members) > room and batch.ids:
            return
        batch.ids += members
        if members and window.window_id not in batch.windows[-1:]:
            batch.windows.append(window.window_id)
        if batch.is_full:
            return
