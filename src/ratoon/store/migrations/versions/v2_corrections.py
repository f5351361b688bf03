"""The index of captured calls, corrections, and indexes by window."""

import sqlalchemy as sql
from alembic import op

from ratoon.store.call_index import index_all

revision = "2"
down_revision = "1"


def upgrade() -> None:
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    op.create_table(
        "ratoon_call_index",
        sql.Column(
            "number",
            sql.Integer if is_sqlite else sql.BigInteger,
            primary_key=True,
            autoincrement=False,
        ),
        sql.Column("id", sql.Text, nullable=False),
        sql.Column("kind", sql.Text, nullable=False),
        sql.Column("version", sql.Integer, nullable=False),
        sql.Column("reward", sql.Double),
        sql.Column("doubt", sql.Double, nullable=False),
        sql.Column("is_tested", sql.Boolean, nullable=False),
    )
    op.execute(
        "CREATE VIRTUAL TABLE ratoon_call_words USING fts5(words, detail=none, columnsize=0)"
        if is_sqlite
        else "CREATE TABLE ratoon_call_words (rowid bigint PRIMARY KEY, words tsvector NOT NULL)"
    )
    op.create_table(
        "ratoon_corrections",
        sql.Column("call_id", sql.Text, primary_key=True),
        sql.Column("number", sql.Integer, primary_key=True),
        sql.Column("time", sql.DateTime, nullable=False),
        sql.Column("verdict", sql.Text, nullable=False),
        sql.Column("is_test", sql.Boolean, nullable=False),
        sql.Column("answer", sql.Text, nullable=False),
    )
    index_all(op.get_bind())
    # Indexes are built faster over full tables than row by row.
    op.create_index("ratoon_call_index_by_id", "ratoon_call_index", ["id"], unique=True)
    for column in ("kind", "version", "doubt"):
        op.create_index(f"ratoon_call_index_by_{column}", "ratoon_call_index", [column, "number"])
    for table in ("ratoon_trajectories", "ratoon_episodes"):
        op.create_index(f"{table}_by_window", table, ["window_id", "start"])
    if not is_sqlite:
        op.execute("CREATE INDEX ratoon_call_words_by_word ON ratoon_call_words USING gin (words)")
        op.execute("ANALYZE ratoon_call_index, ratoon_call_words")
