"""Ratoon's tables as the latest migration leaves them."""

from datetime import UTC, datetime

import sqlalchemy as sql


class AnyText(sql.TypeDecorator[str]):
    """Text kept as ASCII with backslash escapes, since PostgreSQL refuses NUL and surrogates."""

    impl = sql.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sql.Dialect) -> str | None:
        return value and value.encode("unicode_escape").decode()

    def process_result_value(self, value: str | None, dialect: sql.Dialect) -> str | None:
        return value and value.encode().decode("unicode_escape")


class UtcTime(sql.TypeDecorator[datetime]):
    """A time kept in UTC without a zone, so that the session's zone cannot shift it."""

    impl = sql.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sql.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sql.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


metadata = sql.MetaData()

trajectories = sql.Table(
    "ratoon_trajectories",
    metadata,
    sql.Column("id", AnyText, primary_key=True),
    sql.Column("window_id", AnyText, nullable=False),
    sql.Column("scenario_id", AnyText),
    sql.Column("archetype", AnyText),
    sql.Column("start", UtcTime),
    sql.Column("step_count", sql.Integer, nullable=False),
    sql.Column("is_training_data", sql.Boolean, nullable=False),
    sql.Column("is_evaluation", sql.Boolean, nullable=False),
    # Last, so that SQLite reads the columns above without walking through it.
    sql.Column("record", sql.Text, nullable=False),
)

verdicts = sql.Table(
    "ratoon_verdicts",
    metadata,
    sql.Column("key", AnyText, primary_key=True),
    sql.Column("value", AnyText, nullable=False),
)
