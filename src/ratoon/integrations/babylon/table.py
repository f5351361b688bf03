"""Babylon's own ``trajectories`` table, whose schema is never altered."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sql

from ratoon.core.errors import DataError
from ratoon.core.trajectories import Trajectory
from ratoon.formats import Logged, to_babylon_row, to_trajectory
from ratoon.formats.babylon import COLUMNS
from ratoon.formats.json_text import to_json
from ratoon.store.database import Database, reason
from ratoon.store.records import TOLERANCE, Entry, difference, paged, restore

logger = logging.getLogger(__name__)

_TABLE = "trajectories"

_NOT_FROM_THE_LOG = {
    *("id", "aiJudgeReward", "aiJudgeReasoning", "judgedAt", "usedInTraining", "trainedInBatch")
}
"""Babylon sets these itself, mostly after the episode."""


class BabylonTable:
    """The table in whichever revision it has. All but `add` need only the right to SELECT."""

    def __init__(self, database: Database) -> None:
        self.name = database.name
        self._database = database
        self._table = database.transact(
            lambda connection: sql.Table(
                _TABLE, sql.MetaData(), autoload_with=connection, resolve_fks=False
            )
        )
        self._key = self._table.c.trajectoryId
        self._has_warned = False

    @staticmethod
    def is_in(database: Database) -> bool:
        return database.columns(_TABLE) >= {"trajectoryId", "stepsJson"}

    def close(self) -> None:
        self._database.close()

    def add(self, batch: Sequence[Logged]) -> dict[str, DataError | None]:
        """As `Store.add`, but a row that breaks a constraint is refused alone.

        Top-level fields without a column are dropped, and ``llm_call_logs`` is not filled.
        """

        def insert_each(connection: sql.Connection) -> dict[str, DataError | None]:
            outcomes: dict[str, DataError | None] = {}
            for logged in sorted(batch, key=lambda logged: logged.id):
                try:
                    if self._insert(connection, logged.trajectory):
                        outcomes[logged.id] = None
                except DataError as error:
                    outcomes[logged.id] = DataError(error.problem, logged.origin, error.field)
            return outcomes

        return self._database.transact(insert_each)

    def refusals(self, batch: Sequence[Logged]) -> dict[str, DataError]:
        """As `Store.refusals`. Only an insert can tell whether a foreign key holds."""
        refused = {}
        for logged in batch:
            try:
                self._row(logged.trajectory)
            except DataError as error:
                refused[logged.id] = DataError(error.problem, logged.origin, error.field)
        return refused

    def compare(self, batch: Sequence[Logged], tolerance: float = 0.0) -> dict[str, str | None]:
        """As `Store.compare`, in what the table can hold. It rounds times to the millisecond."""
        given = {logged.id: logged for logged in batch}
        differences: dict[str, str | None] = {}
        for row in paged(self._database, self._table.select(), self._key, given):
            try:
                ours = self._comparable(to_babylon_row(given[row.trajectoryId].trajectory))
                theirs = self._comparable(to_babylon_row(to_trajectory(row._asdict())))
                differences[row.trajectoryId] = difference(ours, theirs, max(tolerance, TOLERANCE))
            except DataError as error:
                differences[row.trajectoryId] = error.field
        return differences

    def entries(self, since: datetime | None = None) -> Iterator[Entry | DataError]:
        """A line on each row. The steps of those that began before ``since`` are not fetched."""
        columns: dict[str, sql.ColumnElement[Any]] = dict(self._table.c.items())
        if since:
            old = self._table.c.startTime < since.astimezone(UTC).replace(tzinfo=None)
            columns["stepsJson"] = sql.case((old, "[]"), else_=self._table.c.stepsJson)
        query = sql.select(*(column.label(name) for name, column in columns.items()))
        for item in self._read(query, None):
            yield item if isinstance(item, DataError) else Entry.of(item)

    def read(self, ids: Collection[str] | None = None) -> Iterator[Logged | DataError]:
        """Stream the trajectories with these ids, or all."""
        return self._read(self._table.select(), ids)

    def _read(
        self, query: sql.Select[Any], ids: Collection[str] | None
    ) -> Iterator[Logged | DataError]:
        for row in paged(self._database, query, self._key, ids):
            yield restore(to_json(row._asdict()), f"{self.name}, row {row.trajectoryId!r}")

    def _insert(self, connection: sql.Connection, trajectory: Trajectory) -> bool:
        row = self._row(trajectory)
        insert = self._database.insert_new(self._table).returning(self._key)
        try:
            with connection.begin_nested():
                return connection.scalar(insert, row) is not None
        except (sql.exc.IntegrityError, sql.exc.DataError) as error:
            raise DataError(f"Babylon's table refuses it: {reason(error)}") from None

    def _row(self, trajectory: Trajectory) -> dict[str, Any]:
        """The values that the table has columns for, unless one would be cut short."""
        if trajectory.archetype and "archetype" not in self._table.c and not self._has_warned:
            self._has_warned = True
            logger.warning("This revision of Babylon's table has no column to keep archetypes in.")
        now = datetime.now(UTC).replace(tzinfo=None)
        row = to_babylon_row(trajectory) | {"createdAt": now, "updatedAt": now}
        fitted = {name: value for name, value in row.items() if name in self._table.c}
        for name, value in fitted.items():
            limit = getattr(self._table.c[name].type, "length", None)
            if limit and isinstance(value, str) and len(value) > limit:
                raise DataError(f"is longer than its column's {limit} characters", field=name)
        return fitted

    def _comparable(self, row: Mapping[str, Any]) -> Trajectory:
        names = set(COLUMNS).intersection(self._table.c.keys()) - _NOT_FROM_THE_LOG
        return to_trajectory({name: row[name] for name in COLUMNS if name in names})
