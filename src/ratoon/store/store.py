"""Ratoon's own tables, and opening the database that the settings name."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from typing import Self

import sqlalchemy as sql

from ratoon.config.plugins import DATABASES, load, load_all
from ratoon.core.errors import DataError
from ratoon.formats import Logged, parse_trajectory
from ratoon.formats.logged import with_id
from ratoon.store.calls import Calls
from ratoon.store.captures import Captures, captured_entries, captured_ids, captured_texts
from ratoon.store.corrections import Corrections
from ratoon.store.database import LOCAL_URL, Database, StoreError
from ratoon.store.evidence import Evidence
from ratoon.store.foreign import ForeignTable
from ratoon.store.ledger import Ledger
from ratoon.store.records import (
    LOGGED_FIELDS,
    MAX_ID_CHARS,
    Entry,
    difference,
    paged,
    restore,
)
from ratoon.store.registry import Registry
from ratoon.store.schema import VERSION_TABLE, Tables, refuse_foreign
from ratoon.store.settings import StoreConfig
from ratoon.store.tables import trajectories, verdicts

logger = logging.getLogger(__name__)


class Verdicts:
    """A cache of texts by key, which threads and processes may share."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, key: str) -> str | None:
        query = sql.select(verdicts.c.value).where(verdicts.c.key == key)
        return next((row.value for row in self._database.rows(query)), None)

    def put(self, key: str, value: str) -> None:
        """Keep a verdict, in place of any earlier one."""

        def write(connection: sql.Connection) -> None:
            connection.execute(self._database.insert_new(verdicts).values(key=key, value=value))
            connection.execute(verdicts.update().where(verdicts.c.key == key).values(value=value))

        self._database.transact(write)


class Store:
    """Trajectories, models and the evidence on them, in SQLite or PostgreSQL.

    The tables, and a SQLite file, are created by the first write. Until then the store is empty.
    Threads may share a `Store`, and processes may share its database.

    Args:
        database: A URL. By default ``DATABASE_URL``, or else a file in ``./.ratoon``.

    Raises:
        StoreError: The database is out of reach, is another program's, or is from a newer release.

    Example:
        >>> with Store("sqlite:///logs.sqlite") as store:
        ...     lines = [logged.text for logged in store.read()]
    """

    def __init__(self, database: str | Database | None = None) -> None:
        self._database = database if isinstance(database, Database) else Database(database)
        self.name = self._database.name
        try:
            if owner := owner_of(self._database):
                raise StoreError(f"{self.name} is {owner}'s database, and not a Ratoon store.")
            self.tables = Tables(self._database)
        except StoreError:
            self.close()
            raise
        self.captures = Captures(self.tables)
        self.calls = Calls(self.tables)
        self.corrections = Corrections(self.tables)
        self.registry = Registry(self.tables)
        self.evidence = Evidence(self.tables)
        self.ledger = Ledger(self.tables)
        self._has_warned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def migrate(self) -> None:
        """Create the tables, or bring them up to date."""
        self.tables.migrate()

    @property
    def version(self) -> int:
        """The schema's version, or 0 if there are no tables yet."""
        return self.tables.version

    @property
    def verdicts(self) -> Verdicts:
        """The judge's cache."""
        self.tables.prepare_to_write()
        return Verdicts(self._database)

    def add(self, batch: Sequence[Logged]) -> dict[str, DataError | None]:
        """In one transaction, insert those whose ids are free. Nothing is ever overwritten.

        Returns:
            ``None`` for each id that was inserted, and the reason for each that cannot be.
        """
        refused = self.refusals(batch)
        captured = captured_ids(self.tables, [logged.id for logged in batch])
        # In one order, so that two imports cannot deadlock.
        rows = [
            {name: getattr(logged, name) for name in LOGGED_FIELDS} | {"record": logged.text}
            for logged in sorted(batch, key=lambda logged: logged.id)
            if logged.id not in refused and logged.id not in captured
        ]
        if not rows:
            return {**refused}
        self.tables.prepare_to_write()
        insert = self._database.insert_new(trajectories).returning(trajectories.c.id)
        added = self._database.transact(lambda connection: connection.scalars(insert, rows).all())
        return dict.fromkeys(added) | refused

    def refusals(self, batch: Sequence[Logged]) -> dict[str, DataError]:
        """The error, by id, for each record that does not fit the table."""
        too_long = f"is longer than {MAX_ID_CHARS} characters"
        return {
            logged.id: DataError(too_long, logged.origin, "trajectoryId")
            for logged in batch
            if len(logged.id) > MAX_ID_CHARS
        }

    def compare(self, batch: Sequence[Logged], tolerance: float = 0.0) -> dict[str, str | None]:
        """For each of these ids that is stored, the first field that differs, or ``None``."""
        given = {logged.id: logged for logged in batch}
        return {key: _difference(given[key], text, tolerance) for key, text in self._texts(given)}

    def entries(self, since: datetime | None = None) -> Iterator[Entry]:
        """An entry for every trajectory. ``since`` is ignored, as the index is cheap to read."""
        if not self._has_warned and (other := _other_program(self._database)):
            self._has_warned = True
            notice = "%s is a Ratoon store, so %s's table in it is not read. Import its export."
            logger.warning(notice, self.name, other)
        query = sql.select(*(trajectories.c[name] for name in LOGGED_FIELDS))
        yield from (Entry(**row._asdict()) for row in self.tables.rows(query))
        yield from captured_entries(self.tables)

    def read(self, ids: Collection[str] | None = None) -> Iterator[Logged | DataError]:
        """Stream the trajectories with these ids, or all: those imported, then those captured."""
        for key, text in self._texts(ids):
            found = restore(text, f"{self.name}, row {key!r}")
            # A record with no id of its own keeps the digest that it was stored under.
            yield (
                with_id(found, key) if isinstance(found, Logged) and found.id not in text else found
            )

    def _texts(self, ids: Collection[str] | None) -> Iterator[tuple[str, str]]:
        if self.tables.exist():
            query = sql.select(trajectories.c.id, trajectories.c.record)
            for row in paged(self._database, query, trajectories.c.id, ids):
                yield row.id, row.record
            yield from captured_texts(self.tables, ids)


def _difference(logged: Logged, stored: str, tolerance: float) -> str | None:
    if logged.text == stored:
        return None
    try:
        return difference(logged.trajectory, parse_trajectory(stored), tolerance)
    except DataError as damage:
        return damage.field


def owner_of(database: Database) -> str | None:
    """The other program whose database this is. One with Ratoon's tables stays a store."""
    return None if database.columns(VERSION_TABLE) else _other_program(database)


def _other_program(database: Database) -> str | None:
    return next((name for name, kind in load_all(DATABASES).items() if kind.is_in(database)), None)


def open_database(config: StoreConfig, *, must_exist: bool = False) -> Store | ForeignTable:
    """Open the store that the settings name, or a known program's table. The caller closes it.

    A missing SQLite file reads as an empty store. So commands that only read pass ``must_exist``,
    which refuses a missing file that the user named, as it is probably a typo.
    """
    database = Database(config.database_url)
    with ExitStack() as on_failure:
        on_failure.callback(database.close)
        is_named = config.database_url or os.environ.get("DATABASE_URL")
        if must_exist and is_named and database.file and not database.file.exists():
            raise StoreError(
                f"There is no store {database.file}. Check the path, or make it: ratoon migrate"
            )
        owner = owner_of(database)
        opened: Store | ForeignTable = (
            load(DATABASES, owner)(database) if owner else Store(database)
        )
        if isinstance(opened, Store):
            refuse_foreign(database)  # now, and not when the work's result is to be written
        on_failure.pop_all()
    return opened


def open_store(config: StoreConfig, *, must_exist: bool = False) -> Store:
    """Open a writable store. If the settings name another program's database, use the local one.

    Example:
        >>> with open_store(config) as store:
        ...     store.verdicts.put(key, verdict)
    """
    opened = open_database(config, must_exist=must_exist)
    if isinstance(opened, Store):
        return opened
    opened.close()
    return Store(LOCAL_URL)
