"""`import_logs`, `migrate` and `windows`: filling, upgrading and listing the store."""

import logging
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ratoon.core.errors import ConfigError, DataError
from ratoon.core.progress import Progress, no_progress
from ratoon.formats import Logged
from ratoon.store.database import LOCAL_URL, Database, StoreError
from ratoon.store.foreign import ForeignTable
from ratoon.store.importing import check_batch, import_batch, read_batches, rehearse_batch
from ratoon.store.records import Table
from ratoon.store.selection import Seen, Window, existing, left_out, open_logs, survey
from ratoon.store.settings import LogsConfig, StoreConfig
from ratoon.store.store import Store, open_database, owner_of

logger = logging.getLogger(__name__)

DEFAULT_SOURCE = Path("training-data-output")


@dataclass(frozen=True)
class ImportResult:
    """What became of each record, or in a dry run what would."""

    store: str
    mode: Literal["import", "dry-run", "check"]
    imported: int
    duplicates: int
    """Records that the store held already. In a check, those that match their rows."""
    refused: tuple[str, ...]
    unfinished: int = 0
    """Records that were still being written. A later import takes them once they have ended."""

    @property
    def rejected(self) -> int:
        return len(self.refused)

    @property
    def read(self) -> int:
        return self.imported + self.duplicates + self.rejected + self.unfinished

    def summary(self) -> dict[str, Any]:
        names = ("store", "mode", "read", "imported", "duplicates", "rejected", "unfinished")
        return {name: getattr(self, name) for name in names} | {"refused": self.refused}


def import_logs(
    *paths: str | Path,
    dry_run: bool = False,
    check: bool = False,
    babylon: bool = False,
    verbose: bool = False,
    progress: Progress = no_progress,
    **settings: Any,
) -> ImportResult:
    """Add the trajectories that the store lacks. It is safe to repeat, interrupt or run twice.

    Args:
        *paths: Files or folders. By default ``./training-data-output``.
        dry_run: Only say what would happen.
        check: Only compare each record with its stored row, and refuse it if they differ.
        babylon: Write to the table of Babylon's own database.
        verbose: Log what became of each record.
        progress: Is told how far the work has come.
        **settings: Those of `StoreConfig`.

    Example:
        >>> ratoon.import_logs("logs", database_url="sqlite:///logs.sqlite").imported
    """
    sources = [existing(Path(path)) for path in paths or [DEFAULT_SOURCE]]
    counts: Counter[str] = Counter()
    refused, seen = [], Seen()
    with closing(open_database(StoreConfig.read(settings))) as opened:
        table = _to_import_into(opened, babylon, check)
        for batch in read_batches(sources, progress):
            sound = [item for item in batch if isinstance(item, Logged) and not item.is_unfinished]
            if check:
                outcomes = check_batch(table, sound)
            else:
                outcomes = (
                    rehearse_batch(table, sound, seen) if dry_run else import_batch(table, sound)
                )
            for item in batch:
                outcome = (
                    item if isinstance(item, DataError) else outcomes.get(item.id, "unfinished")
                )
                if isinstance(outcome, DataError):
                    logger.warning("%s", outcome)
                    refused.append(str(outcome))
                    continue
                counts[outcome] += 1
                if verbose:
                    said = {"imported": "new", "duplicate": "matches" if check else "duplicate"}
                    logger.info("%s: %s", item.origin, said.get(outcome, outcome))
    return ImportResult(
        store=table.name,
        mode="check" if check else "dry-run" if dry_run else "import",
        imported=counts["imported"],
        duplicates=counts["duplicate"],
        refused=tuple(refused),
        unfinished=counts["unfinished"],
    )


def _to_import_into(table: Store | ForeignTable, babylon: bool, check: bool) -> Table:
    if not isinstance(table, Table):
        raise ConfigError(
            f"{table.name} is {table.owner}'s database, which Ratoon only reads. "
            f"Name a store to import into, as in --database-url {LOCAL_URL}."
        )
    if babylon and isinstance(table, Store):
        raise ConfigError(f"--babylon: {table.name} does not have Babylon's trajectories table.")
    if not isinstance(table, Store) and not (babylon or check):
        raise ConfigError(
            f"{table.name} is Babylon's database. Add --babylon to import into its table, "
            "or name a store with --database-url."
        )
    return table


@dataclass(frozen=True)
class MigrateResult:
    """The schema's version before and after. 0 is a database without Ratoon's tables."""

    store: str
    before: int
    after: int
    refused: tuple[str, ...] = ()

    def summary(self) -> dict[str, Any]:
        return {"store": self.store, "before": self.before, "after": self.after}


def migrate(**settings: Any) -> MigrateResult:
    """Create the store's tables, even beside another program's, or upgrade an older release's.

    Args:
        **settings: Those of `StoreConfig`.

    Example:
        >>> ratoon.migrate(database_url="postgresql://localhost/ratoon").after
    """
    with closing(Database(StoreConfig.read(settings).database_url)) as database:
        if owner := owner_of(database):
            raise StoreError(
                f"{database.name} is {owner}'s database, whose schema Ratoon never alters. "
                "It needs no migration to be trained from."
            )
        store = Store(database)
        before = store.version
        store.migrate()
        return MigrateResult(store.name, before, store.version)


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
        progress: Is told how far the work has come.
        **settings: Those of `LogsConfig`.

    Example:
        >>> ratoon.windows(data="logs", min_agents=4).ready
    """
    config = LogsConfig.read(settings)
    with closing(open_logs(config)) as source:
        found, refused = survey(source, config, progress)
    return WindowsResult(source.name, tuple(found), config.min_trajectories, tuple(refused))
