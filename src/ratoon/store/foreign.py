"""Reading another program's table of trajectories where it is. Its schema is never altered."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any, ClassVar

import sqlalchemy as sql

from ratoon.core.errors import DataError
from ratoon.formats import Logged
from ratoon.formats.json_text import to_json
from ratoon.store.database import Database
from ratoon.store.records import Entry, paged, restore

_TABLE = "trajectories"


class ForeignTable(ABC):
    """The table ``trajectories``, in any of its revisions. It needs only the right to SELECT."""

    owner: ClassVar[str]
    """The program that writes it."""
    key_column: ClassVar[str]
    steps_column: ClassVar[str]
    other_columns: ClassVar[tuple[str, ...]] = ()
    """Columns that tell it from other tables with the same key and steps."""

    def __init__(self, database: Database) -> None:
        self.name = database.name
        self._database = database
        self._table = database.transact(
            lambda connection: sql.Table(
                _TABLE, sql.MetaData(), autoload_with=connection, resolve_fks=False
            )
        )
        self._key = self._table.c[self.key_column]

    @classmethod
    def is_in(cls, database: Database) -> bool:
        return database.columns(_TABLE) >= {cls.key_column, cls.steps_column, *cls.other_columns}

    def close(self) -> None:
        self._database.close()

    def entries(self, since: datetime | None = None) -> Iterator[Entry | DataError]:
        """A line on each row. The steps of those that began before ``since`` are not fetched."""
        columns: dict[str, sql.ColumnElement[Any]] = dict(self._table.c.items())
        if since:
            steps = columns[self.steps_column]
            no_steps = sql.literal_column("'[]'", steps.type)
            columns[self.steps_column] = sql.case(
                (self._began_before(since), no_steps), else_=steps
            )
        query = sql.select(*(column.label(name) for name, column in columns.items()))
        for item in self._read(query, None):
            yield item if isinstance(item, DataError) else Entry.of(item)

    def read(self, ids: Collection[str] | None = None) -> Iterator[Logged | DataError]:
        """Stream the trajectories with these ids, or all."""
        return self._read(self._table.select(), ids)

    @abstractmethod
    def _began_before(self, time: datetime) -> sql.ColumnElement[bool]: ...

    def _read(
        self, query: sql.Select[Any], ids: Collection[str] | None
    ) -> Iterator[Logged | DataError]:
        for row in paged(self._database, query, self._key, ids):
            fields = row._asdict()
            yield restore(to_json(fields), f"{self.name}, row {fields[self.key_column]!r}")
