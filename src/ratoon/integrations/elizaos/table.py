"""The ``trajectories`` table of ElizaOS 2, which Ratoon only reads."""

from datetime import datetime

import sqlalchemy as sql

from ratoon.formats.log_eliza import ROW_COLUMNS
from ratoon.store.foreign import ForeignTable


class ElizaTable(ForeignTable):
    """One row for each message that the agent handled."""

    owner = "ElizaOS"
    key_column = "id"
    steps_column = "steps_json"
    other_columns = ROW_COLUMNS

    def _began_before(self, time: datetime) -> sql.ColumnElement[bool]:
        return self._table.c.start_time < int(time.timestamp() * 1000)
