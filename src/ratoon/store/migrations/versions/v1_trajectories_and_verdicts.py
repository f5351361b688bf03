"""Trajectories, and the judge's verdicts."""

import sqlalchemy as sql
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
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
    if op.get_bind().dialect.name == "postgresql":
        # The server's default compression takes longer than all the rest of an import.
        op.execute("ALTER TABLE ratoon_trajectories ALTER record SET STORAGE EXTERNAL")
