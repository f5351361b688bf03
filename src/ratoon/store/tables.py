"""Ratoon's tables as the latest migration leaves them."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sql

from ratoon.formats.json_text import to_json
from ratoon.store.database import StoreError

FORMAT = 1
"""The version of the JSON that the tables hold."""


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


class Document(sql.TypeDecorator[dict[str, Any]]):
    """A JSON object, kept as text beside the version of its format."""

    impl = sql.Text
    cache_ok = True

    def process_bind_param(self, value: dict[str, Any] | None, dialect: sql.Dialect) -> str:
        return to_json({"format": FORMAT, "content": value})

    def process_result_value(self, value: str | None, dialect: sql.Dialect) -> dict[str, Any]:
        with suppress(ValueError):
            match json.loads(value or ""):
                case {"format": version, "content": dict(content)} if version == FORMAT:
                    return content
                case {"format": int(version)} if version > FORMAT:
                    raise StoreError("The store holds a record of a newer release. Upgrade Ratoon.")
        raise StoreError("The store holds a record that is damaged.")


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
    sql.Index("ratoon_trajectories_by_window", "window_id", "start"),
)
verdicts = sql.Table(
    "ratoon_verdicts",
    metadata,
    sql.Column("key", AnyText, primary_key=True),
    sql.Column("value", AnyText, nullable=False),
)
episodes = sql.Table(
    "ratoon_episodes",
    metadata,
    sql.Column("id", AnyText, primary_key=True),  # the id of its first call
    sql.Column("episode", AnyText, unique=True),
    sql.Column("name", AnyText, nullable=False),
    sql.Column("version", sql.Integer, nullable=False),
    sql.Column("arm", sql.Text),  # none unless one arm of a server answered all of it
    sql.Column("user_id", AnyText),
    sql.Column("window_id", AnyText, nullable=False),
    sql.Column("scenario_id", AnyText),
    sql.Column("archetype", AnyText),
    sql.Column("start", UtcTime, nullable=False),
    sql.Column("step_count", sql.Integer, nullable=False),
    sql.Column("size", sql.Integer, nullable=False),
    sql.Column("reward", sql.Double),
    sql.Column("rewarded", UtcTime),
    sql.Index("ratoon_episodes_by_reward", "name", "rewarded"),
    sql.Index("ratoon_episodes_by_window", "window_id", "start"),
)
calls = sql.Table(
    "ratoon_calls",
    metadata,
    sql.Column("id", AnyText, primary_key=True),
    sql.Column("trajectory_id", AnyText, nullable=False),
    sql.Column("step", sql.Integer, nullable=False),
    sql.Column("record", sql.Text, nullable=False),
    sql.Index("ratoon_calls_by_trajectory", "trajectory_id", "step"),
)
call_index = sql.Table(
    "ratoon_call_index",
    metadata,
    sql.Column(
        "number",
        sql.BigInteger().with_variant(sql.Integer, "sqlite"),
        primary_key=True,
        autoincrement=False,
    ),
    sql.Column("id", AnyText, nullable=False),
    sql.Column("kind", AnyText, nullable=False),
    sql.Column("version", sql.Integer, nullable=False),
    sql.Column("reward", sql.Double),  # its trajectory's
    sql.Column("doubt", sql.Double, nullable=False),
    sql.Column("is_tested", sql.Boolean, nullable=False),
    sql.Index("ratoon_call_index_by_id", "id", unique=True),
    sql.Index("ratoon_call_index_by_kind", "kind", "number"),
    sql.Index("ratoon_call_index_by_version", "version", "number"),
    sql.Index("ratoon_call_index_by_doubt", "doubt", "number"),
)
call_words = sql.table(
    "ratoon_call_words", sql.column("rowid", sql.BigInteger), sql.column("words")
)
"""By a call's number. It is an FTS5 table in SQLite, and has a ``tsvector`` in PostgreSQL."""
corrections = sql.Table(
    "ratoon_corrections",
    metadata,
    sql.Column("call_id", AnyText, primary_key=True),
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("time", UtcTime, nullable=False),
    sql.Column("verdict", sql.Text, nullable=False),
    sql.Column("is_test", sql.Boolean, nullable=False),
    sql.Column("answer", Document, nullable=False),
)
versions = sql.Table(
    "ratoon_versions",
    metadata,
    sql.Column("name", AnyText, primary_key=True),
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("base", AnyText, nullable=False),
    sql.Column("checksum", sql.Text, nullable=False),
    sql.Column("time", UtcTime, nullable=False),
    sql.Column("details", Document, nullable=False),
)
adapters = sql.Table(
    "ratoon_adapters",
    metadata,
    sql.Column("checksum", sql.Text, primary_key=True),
    sql.Column("file", sql.Text, primary_key=True),
    sql.Column("part", sql.Integer, primary_key=True),
    sql.Column("content", sql.LargeBinary, nullable=False),
)
changes = sql.Table(
    "ratoon_changes",
    metadata,
    sql.Column("name", AnyText, primary_key=True),
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("time", UtcTime, nullable=False),
    sql.Column("action", sql.Text, nullable=False),
    sql.Column("version", sql.Integer, nullable=False),
    sql.Column("live", sql.Integer, nullable=False),
    sql.Column("canary", sql.Integer),
    sql.Column("share", sql.Double, nullable=False),
    sql.Column("forced", sql.Boolean, nullable=False),
    sql.Column("details", Document, nullable=False),
)
evidence = sql.Table(
    "ratoon_evidence",
    metadata,
    sql.Column("id", sql.Integer, primary_key=True),
    sql.Column("kind", sql.Text, nullable=False),
    sql.Column("suite", AnyText),
    sql.Column("policy", AnyText),
    sql.Column("is_baseline", sql.Boolean, nullable=False),
    sql.Column("time", UtcTime, nullable=False),
    sql.Column("content", Document, nullable=False),
)
rounds = sql.Table(
    "ratoon_rounds",
    metadata,
    sql.Column("name", AnyText, primary_key=True),
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("state", sql.Text, nullable=False),
    sql.Column("started", UtcTime, nullable=False),
    sql.Column("finished", UtcTime),
    sql.Column("details", Document, nullable=False),
)
claims = sql.Table(
    "ratoon_claims",
    metadata,
    sql.Column("name", AnyText, primary_key=True),
    sql.Column("key", AnyText, primary_key=True),
    sql.Column("round", sql.Integer, nullable=False),
)
