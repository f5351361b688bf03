"""The schema's version, migrations, and locked access to Ratoon's tables."""

import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sql
from tenacity import retry, retry_if_exception_message, stop_after_delay, wait_random

from ratoon.store.database import LOCAL_URL, PATIENCE_SECONDS, Database, StoreError

T = TypeVar("T")

LATEST = 2
"""Migrations are numbered from 1, and 0 is a database without Ratoon's tables."""

MIGRATIONS = Path(__file__).with_name("migrations")
VERSION_TABLE = "ratoon_schema"
_LOCK = int.from_bytes(b"ratoon")
_ALEMBIC = threading.Lock()
"""Alembic keeps the migration in progress in a global."""


class Tables:
    """Ratoon's tables in one database. They read as empty until the first write creates them."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.version = version(database)
        # SQLite polls for its lock, which can starve a thread, so threads queue here first.
        self._turn = threading.Lock() if database.file else nullcontext()
        self._is_prepared = False

    def exist(self) -> bool:
        self.version = self.version or version(self.database)
        if 0 < self.version < LATEST:
            name = self.database.name
            raise StoreError(f"An older release wrote the store {name}. Run: ratoon migrate")
        return self.version > 0

    def migrate(self) -> None:
        if self.version < LATEST:
            upgrade(self.database)
            self.version = LATEST
        # Another program's SQLite file keeps its journal mode.
        if self.database.file and not foreign_tables(self.database):
            _enable_wal(self.database)
        self._is_prepared = True

    def prepare_to_write(self) -> None:
        if not self.exist():
            refuse_foreign(self.database)
        if not self._is_prepared:
            self.migrate()

    def rows(self, query: sql.Select[Any]) -> Sequence[sql.Row[Any]]:
        return self.database.rows(query) if self.exist() else ()

    def write(self, topic: str, work: Callable[[sql.Connection], T]) -> T:
        """Commit ``work`` as one transaction, while no other on the same topic runs."""

        def alone(connection: sql.Connection) -> T:
            _lock(connection, _LOCK ^ zlib.crc32(ascii(topic).encode()))
            return work(connection)

        self.prepare_to_write()
        with self._turn:
            return self.database.transact(alone)


def version(database: Database) -> int:
    """The schema's version, or 0 without tables. Raises `StoreError` if it is a newer release's."""
    if not database.columns(VERSION_TABLE):
        return 0
    query = sql.select(sql.column("version_num", sql.Text)).select_from(sql.table(VERSION_TABLE))
    found = database.transact(lambda connection: connection.scalar(query)) or "0"
    if not found.isdecimal() or int(found) > LATEST:
        raise StoreError(
            f"A newer release of Ratoon wrote the store {database.name}: its schema is version "
            f"{found}, and this release knows up to {LATEST}. Upgrade Ratoon."
        )
    return int(found)


def refuse_foreign(database: Database) -> None:
    """Refuse a database that holds someone else's tables, unless `migrate` has added Ratoon's."""
    if not version(database) and (found := foreign_tables(database)):
        raise StoreError(
            f"The database {database.name} holds another program's tables, such as {found[0]}. "
            f"For a store of Ratoon's own, give --database-url {LOCAL_URL}. "
            "To add Ratoon's tables beside those, run: ratoon migrate"
        )


def upgrade(database: Database) -> None:
    """Run the missing migrations in one transaction, one process at a time."""
    from alembic import command, config

    def migrate(connection: sql.Connection) -> None:
        if database.file:
            connection.exec_driver_sql("PRAGMA page_size = 16384")
        _lock(connection, _LOCK)
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(settings, "head")

    if database.file:
        database.file.parent.mkdir(parents=True, exist_ok=True)
    with _ALEMBIC:
        database.transact(migrate)


def foreign_tables(database: Database) -> list[str]:
    return sorted(name for name in database.tables() if not name.startswith("ratoon_"))


@retry(
    retry=retry_if_exception_message(match=".*database is locked"),
    stop=stop_after_delay(PATIENCE_SECONDS),
    wait=wait_random(0, 0.1),
    reraise=True,
)
def _enable_wal(database: Database) -> None:
    """Let readers and the writer run at once. Retried, as SQLite does not wait for this lock."""
    database.transact(lambda link: link.exec_driver_sql("PRAGMA journal_mode = WAL").all())


def _lock(connection: sql.Connection, key: int) -> None:
    """Wait for a lock that lasts as long as the transaction. SQLite has only one."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(sql.select(sql.func.pg_advisory_xact_lock(key)))
