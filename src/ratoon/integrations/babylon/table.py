"""Babylon's own ``trajectories`` table, whose schema is never altered."""

import logging
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sql

from ratoon.core.errors import DataError
from ratoon.core.trajectories import Trajectory
from ratoon.formats import Logged, to_babylon_row, to_trajectory
from ratoon.formats.babylon import COLUMNS
from ratoon.store.database import reason
from ratoon.store.foreign import ForeignTable
from ratoon.store.records import TOLERANCE, difference, paged

logger = logging.getLogger(__name__)

_NOT_FROM_THE_LOG = {
    *("id", "aiJudgeReward", "aiJudgeReasoning", "judgedAt", "usedInTraining", "trainedInBatch")
}
"""Babylon sets these itself, mostly after the episode."""


class BabylonTable(ForeignTable):
    """Babylon's table, to which rows can also be added."""

    owner = "Babylon"
    key_column = "trajectoryId"
    steps_column = "stepsJson"

    _has_warned = False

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

    def _began_before(self, time: datetime) -> sql.ColumnElement[bool]:
        return self._table.c.startTime < time.astimezone(UTC).replace(tzinfo=None)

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
