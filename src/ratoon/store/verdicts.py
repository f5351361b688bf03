"""What the judge has said before."""

import sqlalchemy as sql

from ratoon.store.database import Database
from ratoon.store.tables import verdicts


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
