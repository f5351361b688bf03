"""Connecting to SQLite or PostgreSQL, with errors that never show the password."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_delay,
    wait_exponential,
)

from ratoon.core.errors import ConfigError, RatoonError

logger = logging.getLogger(__name__)

T = TypeVar("T")

LOCAL_URL = "sqlite:///.ratoon/store.sqlite"

PATIENCE_SECONDS = 60
"""How long to wait for a server that went away, or for another process's lock on a file."""

_PRISMA_POOL_PARAMETERS = (
    "connection_limit",
    "max_connection_lifetime",
    "max_idle_connection_lifetime",
    "pgbouncer",
    "pool_timeout",
    "socket_timeout",
    "statement_cache_size",
)
_EXPECTED = "Give sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME."


class StoreError(RatoonError):
    """The database cannot be reached, or does not hold what it should."""


class ConflictError(StoreError):
    """The write conflicts with what is stored, which is left unchanged."""


class NotFoundError(StoreError):
    """Nothing in the store has that id, name or number."""


class Database:
    """The database at ``url``, else at ``DATABASE_URL``, else the local file."""

    def __init__(self, url: str | None = None) -> None:
        parsed = parse_url(url or os.environ.get("DATABASE_URL") or LOCAL_URL)
        self.file = Path(parsed.database or "") if parsed.drivername == "sqlite" else None
        shown = sql.URL.create("postgresql", None, None, parsed.host, parsed.port, parsed.database)
        self.name = str(self.file or shown)
        # A pooler such as PgBouncer loses prepared statements between transactions.
        arguments = {"timeout": PATIENCE_SECONDS} if self.file else {"prepare_threshold": None}
        try:
            self._engine = sql.create_engine(
                parsed, connect_args=arguments, hide_parameters=True, pool_timeout=PATIENCE_SECONDS
            )
        except ImportError:
            raise StoreError(
                "For PostgreSQL, run: pip install 'ratoon[postgres]', "
                "or in a clone uv sync --extra postgres"
            ) from None
        self._was_reached = False

    def transact(self, work: Callable[[sql.Connection], T]) -> T:
        """Run ``work`` in one transaction, and again from its start if the server restarts."""
        retrying = Retrying(
            retry=retry_if_exception_type(sql.exc.OperationalError),
            stop=stop_after_delay(PATIENCE_SECONDS if self._was_reached and not self.file else 0),
            wait=wait_exponential(0.1, max=2),
            before_sleep=self._announce_retry,
            reraise=True,
        )
        try:
            return retrying(lambda: self._attempt(work))
        except DBAPIError as error:
            raise StoreError(f"Cannot use the database {self.name}: {reason(error)}") from None
        except sql.exc.TimeoutError:
            raise StoreError(f"Cannot use the database {self.name}: it is too busy.") from None

    def rows(self, query: sql.Select[Any]) -> Sequence[sql.Row[Any]]:
        return self.transact(lambda connection: connection.execute(query).all())

    def columns(self, table: str) -> set[str]:
        """The names of a table's columns, or none if there is no such table."""

        def inspect(connection: sql.Connection) -> set[str]:
            inspector = sql.inspect(connection)
            found = inspector.get_columns(table) if inspector.has_table(table) else []
            return {column["name"] for column in found}

        return set() if self.file and not self.file.exists() else self.transact(inspect)

    def tables(self) -> set[str]:
        """The names of the tables in all schemas, less the system's own."""

        def inspect(connection: sql.Connection) -> set[str]:
            inspector = sql.inspect(connection)
            schemas = set(inspector.get_schema_names()) - {"information_schema"}
            return {name for schema in schemas for name in inspector.get_table_names(schema)}

        return set() if self.file and not self.file.exists() else self.transact(inspect)

    def insert_new(self, table: sql.TableClause) -> sql.Insert:
        """An insert that passes over rows whose key is taken."""
        return (sqlite if self.file else postgresql).insert(table).on_conflict_do_nothing()  # type: ignore[no-any-return]

    def close(self) -> None:
        self._engine.dispose()

    def _attempt(self, work: Callable[[sql.Connection], T]) -> T:
        with self._engine.begin() as connection:
            self._was_reached = True
            return work(connection)

    def _announce_retry(self, state: RetryCallState) -> None:
        if state.attempt_number == 1:
            logger.warning("Lost %s. Trying again for %d seconds.", self.name, PATIENCE_SECONDS)


def parse_url(text: str) -> sql.URL:
    """Parse a URL in the form of SQLAlchemy, libpq or Prisma. Errors never quote it.

    It may carry libpq's parameters and Prisma's ``schema``. libpq also reads ``PGPASSWORD``.
    """
    try:
        url = sql.make_url(text.strip())
    except (ArgumentError, ValueError):
        raise ConfigError(f"The database URL cannot be read. {_EXPECTED}") from None
    kind = url.get_backend_name().lower()
    if kind == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(drivername="sqlite", database=str(Path(url.database or "").expanduser()))
    if kind not in ("postgres", "postgresql"):
        raise ConfigError(f"The database URL names no SQLite file or PostgreSQL. {_EXPECTED}")
    if text.count("@") > 1 or "password=" in (url.password or ""):
        raise ConfigError(
            "The database URL has a stray @. In a user's name or password, write %40."
        )
    query = {"connect_timeout": "10", "client_encoding": "utf8", **url.query}
    if (schema := query.pop("schema", "public")) != "public":
        query["options"] = f'{query.get("options", "")} -c search_path="{schema}"'
    url = url.set(drivername="postgresql+psycopg", query=query)
    return url.difference_update_query(_PRISMA_POOL_PARAMETERS)


def reason(error: DBAPIError) -> str:
    """The first line of the driver's message. Later lines may quote a whole row."""
    return str(error.orig).strip().partition("\n")[0]
