"""Putting files of logs into a database, or checking them against it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ratoon.core.errors import ConfigError, DataError
from ratoon.core.progress import Progress, no_progress
from ratoon.formats import Logged, read_trajectories
from ratoon.store import BabylonTable, Store
from ratoon.store.differences import TOLERANCE
from ratoon.workflows.logs.files import Seen, conflict, existing
from ratoon.workflows.settings.layers import overlay, validate
from ratoon.workflows.settings.logs import StoreConfig
from ratoon.workflows.setup.store import open_database

logger = logging.getLogger(__name__)

DEFAULT_SOURCE = Path("training-data-output")

_BATCH_RECORDS = 500
_BATCH_CHARS = 8_000_000

Table = Store | BabylonTable
Outcome = Literal["imported", "duplicate"] | DataError


@dataclass(frozen=True)
class ImportResult:
    """What became of each record, or in a dry run what would."""

    store: str
    mode: Literal["import", "dry-run", "check"]
    imported: int
    duplicates: int
    """Records that the store held already. In a check, those that match their rows."""
    refused: tuple[str, ...]

    @property
    def rejected(self) -> int:
        return len(self.refused)

    @property
    def read(self) -> int:
        return self.imported + self.duplicates + self.rejected

    def summary(self) -> dict[str, Any]:
        names = ("store", "mode", "read", "imported", "duplicates", "rejected")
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
        progress: Hears how far the work has come.
        **settings: Those of `StoreConfig`.

    Example:
        >>> ratoon.import_logs("logs", database_url="sqlite:///logs.sqlite").imported
    """
    sources = [existing(Path(path)) for path in paths or [DEFAULT_SOURCE]]
    counts: Counter[str] = Counter()
    refused, seen = [], Seen()
    with closing(open_database(validate(StoreConfig, overlay(settings)))) as table:
        _require_consent(table, babylon, check)
        for batch in _batches(sources, progress):
            sound = [item for item in batch if isinstance(item, Logged)]
            if check:
                outcomes = _check(table, sound)
            else:
                outcomes = _rehearse(table, sound, seen) if dry_run else _import(table, sound)
            for item in batch:
                outcome = item if isinstance(item, DataError) else outcomes[item.id]
                if isinstance(outcome, DataError):
                    logger.warning("%s", outcome)
                    refused.append(str(outcome))
                    continue
                counts[outcome] += 1
                if verbose:
                    said = "matches" if check else "new" if outcome == "imported" else outcome
                    logger.info("%s: %s", item.origin, said)
    return ImportResult(
        store=table.name,
        mode="check" if check else "dry-run" if dry_run else "import",
        imported=counts["imported"],
        duplicates=counts["duplicate"],
        refused=tuple(refused),
    )


def _require_consent(table: Table, babylon: bool, check: bool) -> None:
    if babylon and isinstance(table, Store):
        raise ConfigError(f"--babylon: {table.name} does not have Babylon's trajectories table.")
    if isinstance(table, BabylonTable) and not (babylon or check):
        raise ConfigError(
            f"{table.name} is Babylon's database. Add --babylon to import into its table, "
            "or name a store with --database-url."
        )


def _batches(paths: list[Path], progress: Progress) -> Iterator[list[Logged | DataError]]:
    count = 0
    for done, path in enumerate(paths):
        for batch in _cut(read_trajectories([path])):
            if count:
                progress("Importing", done, len(paths), f"{count:,} read")
            yield batch
            count += len(batch)
    progress("Importing", len(paths), len(paths), f"{count:,} read")


def _cut(items: Iterable[Logged | DataError]) -> Iterator[list[Logged | DataError]]:
    """Cut records into batches of bounded size, in which no id occurs twice."""
    batch: list[Logged | DataError] = []
    sizes: dict[str, int] = {}
    for item in items:
        repeats = isinstance(item, Logged) and item.id in sizes
        if repeats or len(batch) == _BATCH_RECORDS or sum(sizes.values()) > _BATCH_CHARS:
            yield batch
            batch, sizes = [], {}
        batch.append(item)
        if isinstance(item, Logged):
            sizes[item.id] = len(item.text)
    yield batch


def _import(table: Table, batch: list[Logged]) -> Mapping[str, Outcome]:
    added = table.add(batch)
    taken = [logged for logged in batch if logged.id not in added]
    clash = "conflict: a row with another trajectoryId has this primary key"
    return {
        **{logged.id: DataError(clash, logged.origin, "id") for logged in taken},
        **_against_rows(table, taken),
        **{key: error or "imported" for key, error in added.items()},
    }


def _rehearse(table: Table, batch: list[Logged], seen: Seen) -> Mapping[str, Outcome]:
    outcomes = {**_against_rows(table, batch), **table.refusals(batch)}
    for logged in batch:
        if logged.id not in outcomes:
            try:
                outcomes[logged.id] = "imported" if seen.is_new(logged) else "duplicate"
            except DataError as error:
                outcomes[logged.id] = error
    return outcomes


def _check(table: Table, batch: list[Logged]) -> Mapping[str, Outcome]:
    missing = {item.id: DataError(f"no row has the id {item.id!r}", item.origin) for item in batch}
    return {**missing, **_against_rows(table, batch, TOLERANCE)}


def _against_rows(table: Table, batch: list[Logged], tolerance: float = 0.0) -> dict[str, Outcome]:
    """The outcomes of those whose ids are stored."""
    given = {logged.id: logged for logged in batch}
    return {
        key: "duplicate" if field is None else conflict(given[key], "a stored row", field)
        for key, field in table.compare(batch, tolerance).items()
    }
