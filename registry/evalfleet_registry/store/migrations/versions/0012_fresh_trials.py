"""Tie fresh trials to the experiment that they are about, and keep what they explain."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("parent_id", sa.Text()))
    op.add_column("experiments", sa.Column("explanation", sa.Text()))
    op.create_index(op.f("ix_experiments_parent_id"), "experiments", ["parent_id"])
