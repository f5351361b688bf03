"""Importing batches of logs into a table, dry runs of that, and checks against stored rows."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from ratoon.core.errors import DataError
from ratoon.core.progress import Progress
from ratoon.formats import Logged, read_trajectories
from ratoon.store.records import TOLERANCE, Table
from ratoon.store.selection import Seen, conflict

_BATCH_RECORDS = 500
_BATCH_CHARS = 8_000_000


Fate = Literal["imported", "duplicate"] | DataError


def read_batches(paths: list[Path], progress: Progress) -> Iterator[list[Logged | DataError]]:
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


def import_batch(table: Table, batch: list[Logged]) -> Mapping[str, Fate]:
    added = table.add(batch)
    taken = [logged for logged in batch if logged.id not in added]
    clash = "conflict: a row with another trajectoryId has this primary key"
    return {
        **{logged.id: DataError(clash, logged.origin, "id") for logged in taken},
        **_against_rows(table, taken),
        **{key: error or "imported" for key, error in added.items()},
    }


def rehearse_batch(table: Table, batch: list[Logged], seen: Seen) -> Mapping[str, Fate]:
    outcomes = {**_against_rows(table, batch), **table.refusals(batch)}
    for logged in batch:
        if logged.id not in outcomes:
            try:
                outcomes[logged.id] = "imported" if seen.is_new(logged) else "duplicate"
            except DataError as error:
                outcomes[logged.id] = error
    return outcomes


def check_batch(table: Table, batch: list[Logged]) -> Mapping[str, Fate]:
    missing = {item.id: DataError(f"no row has the id {item.id!r}", item.origin) for item in batch}
    return {**missing, **_against_rows(table, batch, TOLERANCE)}


def _against_rows(table: Table, batch: list[Logged], tolerance: float = 0.0) -> dict[str, Fate]:
    """For each record whose id is already stored: "duplicate", or the conflict."""
    given = {logged.id: logged for logged in batch}
    return {
        key: "duplicate" if field is None else conflict(given[key], "a stored row", field)
        for key, field in table.compare(batch, tolerance).items()
    }
