"""Trajectories, verdicts, captures, the registry, evidence and the ledger."""

import sqlalchemy as sql
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    _logs()
    _captures()
    _registry()
    _evidence()
    _ledger()
    if op.get_bind().dialect.name == "postgresql":
        # The server's default compression takes longer than all the rest of an import.
        op.execute("ALTER TABLE ratoon_trajectories ALTER record SET STORAGE EXTERNAL")
        op.execute("ALTER TABLE ratoon_adapters ALTER content SET STORAGE EXTERNAL")


def _logs() -> None:
    op.create_table(
        "ratoon_trajectories",
        sql.Column("id", sql.Text, primary_key=True),
        sql.Column("window_id", sql.Text, nullable=False),
        sql.Column("scenario_id", sql.Text),
        sql.Column("archetype", sql.Text),
        sql.Column("start", sql.DateTime),
        sql.Column("step_count", sql.Integer, nullable=False),
        sql.Column("is_training_data", sql.Boolean, nullable=False),
        sql.Column("is_evaluation", sql.Boolean, nullable=False),
        sql.Column("record", sql.Text, nullable=False),
    )
    op.create_table(
        "ratoon_verdicts",
        sql.Column("key", sql.Text, primary_key=True),
        sql.Column("value", sql.Text, nullable=False),
    )


def _captures() -> None:
    op.create_table(
        "ratoon_episodes",
        sql.Column("id", sql.Text, primary_key=True),
        sql.Column("episode", sql.Text, unique=True),
        sql.Column("name", sql.Text, nullable=False),
        sql.Column("version", sql.Integer, nullable=False),
        sql.Column("arm", sql.Text),
        sql.Column("user_id", sql.Text),
        sql.Column("window_id", sql.Text, nullable=False),
        sql.Column("scenario_id", sql.Text),
        sql.Column("archetype", sql.Text),
        sql.Column("start", sql.DateTime, nullable=False),
        sql.Column("step_count", sql.Integer, nullable=False),
        sql.Column("size", sql.Integer, nullable=False),
        sql.Column("reward", sql.Double),
        sql.Column("rewarded", sql.DateTime),
    )
    op.create_index("ratoon_episodes_by_reward", "ratoon_episodes", ["name", "rewarded"])
    op.create_table(
        "ratoon_calls",
        sql.Column("id", sql.Text, primary_key=True),
        sql.Column("trajectory_id", sql.Text, nullable=False),
        sql.Column("step", sql.Integer, nullable=False),
        sql.Column("record", sql.Text, nullable=False),
    )
    op.create_index("ratoon_calls_by_trajectory", "ratoon_calls", ["trajectory_id", "step"])


def _registry() -> None:
    op.create_table(
        "ratoon_versions",
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("number", sql.Integer, primary_key=True),
        sql.Column("base", sql.Text, nullable=False),
        sql.Column("checksum", sql.Text, nullable=False),
        sql.Column("time", sql.DateTime, nullable=False),
        sql.Column("details", sql.Text, nullable=False),
    )
    op.create_table(
        "ratoon_adapters",
        sql.Column("checksum", sql.Text, primary_key=True),
        sql.Column("file", sql.Text, primary_key=True),
        sql.Column("part", sql.Integer, primary_key=True),
        sql.Column("content", sql.LargeBinary, nullable=False),
    )
    op.create_table(
        "ratoon_changes",
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("number", sql.Integer, primary_key=True),
        sql.Column("time", sql.DateTime, nullable=False),
        sql.Column("action", sql.Text, nullable=False),
        sql.Column("version", sql.Integer, nullable=False),
        sql.Column("live", sql.Integer, nullable=False),
        sql.Column("canary", sql.Integer),
        sql.Column("share", sql.Double, nullable=False),
        sql.Column("forced", sql.Boolean, nullable=False),
        sql.Column("details", sql.Text, nullable=False),
    )


def _evidence() -> None:
    op.create_table(
        "ratoon_evidence",
        sql.Column("id", sql.Integer, primary_key=True),
        sql.Column("kind", sql.Text, nullable=False),
        sql.Column("suite", sql.Text),
        sql.Column("policy", sql.Text),
        sql.Column("is_baseline", sql.Boolean, nullable=False),
        sql.Column("time", sql.DateTime, nullable=False),
        sql.Column("content", sql.Text, nullable=False),
    )


def _ledger() -> None:
    op.create_table(
        "ratoon_rounds",
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("number", sql.Integer, primary_key=True),
        sql.Column("state", sql.Text, nullable=False),
        sql.Column("started", sql.DateTime, nullable=False),
        sql.Column("finished", sql.DateTime),
        sql.Column("details", sql.Text, nullable=False),
    )
    op.create_table(
        "ratoon_claims",
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("key", sql.Text, primary_key=True),
        sql.Column("round", sql.Integer, nullable=False),
    )
