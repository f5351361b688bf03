"""Finding trajectories by user or age, and deleting them so that their words are gone."""

import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

import sqlalchemy as sql

from ratoon.core.errors import DataError
from ratoon.core.progress import Progress
from ratoon.core.seeds import fingerprint
from ratoon.core.trajectories import Trajectory
from ratoon.formats import Logged, calls_of
from ratoon.store import call_index as index
from ratoon.store.database import PATIENCE_SECONDS
from ratoon.store.records import paged, restore
from ratoon.store.schema import foreign_tables
from ratoon.store.store import Store
from ratoon.store.tables import (
    call_index,
    call_words,
    calls,
    changes,
    corrections,
    episodes,
    evidence,
    rounds,
    trajectories,
    versions,
)

BATCH = 200
"""The trajectories in one transaction, for which a server's captures may have to wait."""

_OF_A_KINDS_TEXT = ("pattern", "form", "terms")
_USER_FIELDS = ("user", "userId", "user_id")

_CHECKPOINT_SECONDS, _CHECKPOINT_TRIES = 1.0, 10
"""Writers wait while a checkpoint does, so it tries briefly and often."""

_WITH_WORDS = (calls, call_index, call_words, corrections, episodes, trajectories, evidence)
_FOR_POSTGRESQL = (
    "PostgreSQL keeps deleted rows on disk until you run `VACUUM (FULL, ANALYZE) {}`, which locks "
    "those tables meanwhile. Its write-ahead log has them until it is recycled."
).format(", ".join(table.name for table in _WITH_WORDS))


@dataclass
class Found:
    """The trajectories to forget."""

    captured: dict[str, datetime] = field(default_factory=dict)
    """When each began, by its id."""
    episodes: set[str] = field(default_factory=set)
    """The captured ones that have several calls."""
    calls: int = 0
    imported: list[str] = field(default_factory=list)
    undated: int = 0
    """Imported ones that stay because their age is unknown."""
    refused: list[str] = field(default_factory=list)
    """A message for each record that stays because its user cannot be read."""

    @property
    def ids(self) -> list[str]:
        return [*self.captured, *self.imported]


def batches(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ids[start : start + BATCH] for start in range(0, len(ids), BATCH))


def find(
    store: Store, users: Collection[str], before: datetime | None, progress: Progress
) -> Found:
    """The trajectories, captured or imported, that meet each criterion that is given."""
    query = episodes.select().where(episodes.c.start < before) if before else episodes.select()
    found = _captured(store, query.where(episodes.c.user_id.in_(users)) if users else query)
    c = trajectories.c
    dated = sql.select(c.id, c.start)
    dated = dated.where((c.start < before) | c.start.is_(None)) if before else dated
    starts = {row.id: row.start for row in store.tables.rows(dated)}
    for key in _of_users(store, users, starts, found.refused, progress) if users else starts:
        if before and starts[key] is None:
            found.undated += 1
        else:
            found.imported.append(key)
    return found


def find_expired(store: Store, name: str, before: datetime, limit: int) -> Found:
    """Old trajectories that were captured under a name, or under ``NAME:…`` by its specialists."""
    c = episodes.c
    known = (row.name for row in store.tables.rows(sql.select(c.name).distinct()))
    names = [each for each in known if each == name or each.startswith(f"{name}:")]
    query = episodes.select().where(c.name.in_(names), c.start < before)
    return _captured(store, query.limit(limit))


def _captured(store: Store, query: sql.Select[Any]) -> Found:
    c = episodes.c
    rows = store.tables.rows(query.with_only_columns(c.id, c.start, c.step_count))
    return Found(
        captured={row.id: row.start for row in rows},
        episodes={row.id for row in rows if row.step_count > 1},
        calls=sum(row.step_count for row in rows),
    )


def _of_users(
    store: Store,
    users: Collection[str],
    ids: Collection[str],
    refused: list[str],
    progress: Progress,
) -> Iterator[str]:
    """An imported record's user has no column, so each record is read."""
    c = trajectories.c
    for done, row in enumerate(paged(store.tables.database, sql.select(c.id, c.record), c.id, ids)):
        item = restore(row.record, f"{store.name}, row {row.id!r}")
        if isinstance(item, DataError):
            refused.append(str(item))
        elif not _users_of(item.trajectory).isdisjoint(users):
            yield row.id
        progress("Reading imported logs", done + 1, len(ids))


def _users_of(trajectory: Trajectory) -> set[str]:
    places = trajectory.extra, trajectory.metadata
    named = (place.get(name) for place in places for name in _USER_FIELDS)
    return {trajectory.agent_id, *(str(name) for name in named if isinstance(name, str | int))}


def suite_problems(store: Store, found: Found) -> dict[str, set[str]]:
    """For each suite that was saved from logs, the ids of its problems that hold these calls."""
    holders: dict[str, list[tuple[str, str]]] = {}
    for name in store.evidence.suite_names() if found.ids else ():
        suite = store.evidence.suite(name)
        is_of_logs = suite and suite.content["settings"]["task"] == "logs"
        for problem in suite.content["problems"] if suite and is_of_logs else ():
            for call in (call for each in problem["recordings"] for call in each["calls"]):
                key = fingerprint(call["chat"]["messages"])
                holders.setdefault(key, []).append((name, problem["id"]))
    problems: dict[str, set[str]] = {}
    for item in store.read(found.ids) if holders else ():
        for key in _chat_keys(item.trajectory) if isinstance(item, Logged) else ():
            for name, problem_id in holders.get(key, ()):
                problems.setdefault(name, set()).add(problem_id)
    return problems


def _chat_keys(trajectory: Trajectory) -> Iterator[str]:
    """A suite does not say whose its calls are, so they are known by what was said."""
    for think in (False, True):
        for call in calls_of(trajectory, render_steps=True, think=think):
            yield fingerprint(call.chat.messages)


def trim_suite(store: Store, name: str, problems: Collection[str]) -> None:
    """Take problems out of a suite and its evaluations. What is left empty is deleted."""
    c = evidence.c
    query = evidence.select().where(c.suite == name, c.kind.in_(["suite", "evaluation"]))

    def write(connection: sql.Connection) -> None:
        _overwrite_deleted(connection)
        for row in connection.execute(query).all():
            part, key = ("problems", "id") if row.kind == "suite" else ("trials", "problem")
            kept = [each for each in row.content[part] if each[key] not in problems]
            if any(row.kind == "suite" or each["value"] is not None for each in kept):
                content = row.content | {part: kept}
                connection.execute(evidence.update().where(c.id == row.id).values(content=content))
            else:
                connection.execute(evidence.delete().where(c.id == row.id))

    store.tables.write("evidence", write)


def erase_kind(store: Store, name: str) -> None:
    """Take a kind's fixed text and answers out of its records, after which nothing serves it."""

    def write(connection: sql.Connection) -> None:
        _overwrite_deleted(connection)
        for table in (rounds, versions, changes):
            for row in connection.execute(table.select().where(table.c.name == name)).all():
                kept = {k: v for k, v in row.details.items() if k not in _OF_A_KINDS_TEXT}
                this = table.update().where(table.c.name == name, table.c.number == row.number)
                connection.execute(this.values(details=kept))

    store.tables.write("registry", write)


def delete(store: Store, found: Found, progress: Progress) -> None:
    """Delete whole trajectories, a batch in each transaction."""

    def write(ids: Sequence[str], connection: sql.Connection) -> None:
        _overwrite_deleted(connection)
        # An episode goes before its calls, so that no call can join it in between.
        connection.execute(episodes.delete().where(episodes.c.id.in_(ids)))
        index.remove(connection, ids)  # which waits for a correction that is being written
        corrected = corrections.c.call_id.in_(index.of_trajectories(ids))
        connection.execute(corrections.delete().where(corrected))
        for key in (calls.c.trajectory_id, trajectories.c.id):
            connection.execute(key.table.delete().where(key.in_(ids)))

    everything, done = found.ids, 0
    for ids in batches(everything):
        began = time.monotonic()
        store.tables.write("forgetting", partial(write, ids))
        done += len(ids)
        progress("Deleting trajectories", done, len(everything))
        if store.tables.database.file:  # other processes poll for its lock, and would starve
            time.sleep(min(time.monotonic() - began, 1))


def _overwrite_deleted(connection: sql.Connection) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA secure_delete = ON").all()


def scrub(store: Store, *, vacuum: bool) -> str | None:
    """Clear deleted rows from SQLite's files. Returns why that failed, or what PostgreSQL needs.

    Deleting overwrites a row, but not the copies that SQLite left when it moved the row earlier.
    Only ``vacuum`` clears those. It rewrites the whole file, and writers wait for it.
    """
    database = store.tables.database
    if not database.file:
        return _FOR_POSTGRESQL
    left = f"Deleted words may remain in {store.name} and its -wal file"
    is_shared = bool(foreign_tables(database))  # whose row ids a vacuum may change
    try:
        with closing(sqlite3.connect(database.file, PATIENCE_SECONDS)) as connection:
            if vacuum:  # FTS5 only marks a call's hashed words as deleted, until it merges them
                with connection:
                    connection.execute("PRAGMA secure_delete = ON")
                    connection.execute(
                        f"INSERT INTO {call_words.name}({call_words.name}) VALUES ('optimize')"
                    )
            if vacuum and not is_shared:
                connection.execute("VACUUM")
            if not _empty_log(connection):
                return f"{left}: another program is reading it. Stop that, and forget again."
    except sqlite3.Error as error:
        return f"{left}: {error}. Mend that, and forget again."
    if vacuum and is_shared:
        return f"{left}: it has another program's tables, so run VACUUM on it yourself."
    return None


def _empty_log(connection: sqlite3.Connection) -> bool:
    connection.execute(f"PRAGMA busy_timeout = {1000 * _CHECKPOINT_SECONDS:.0f}")
    for _ in range(_CHECKPOINT_TRIES):
        [(is_busy, *_)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if not is_busy:
            return True
        time.sleep(_CHECKPOINT_SECONDS / 5)
    return False
