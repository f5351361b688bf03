"""Which version a store's tables have, and bringing them up to date."""

from pathlib import Path

import sqlalchemy as sql

from ratoon.store.database import Database, StoreError

LATEST = 1
"""Migrations are numbered from 1, and 0 is a database without Ratoon's tables."""

MIGRATIONS = Path(__file__).with_name("migrations")
VERSION_TABLE = "ratoon_schema"

_LOCK = int.from_bytes(b"ratoon")


def version(database: Database) -> int:
    """The version of the tables, unless a newer release wrote them."""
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


def upgrade(database: Database) -> None:
    """Run the missing migrations in one transaction, one process at a time."""
    from alembic import command, config

    def migrate(connection: sql.Connection) -> None:
        if database.file:
            connection.exec_driver_sql("PRAGMA page_size = 16384")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_LOCK)))
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(settings, "head")

    if database.file:
        database.file.parent.mkdir(parents=True, exist_ok=True)
    database.transact(migrate)
