"""Keep what running trials have paid and recorded."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("leases", sa.Column("reported", sa.Text()))
    op.create_table(
        "recording_parts",
        sa.Column("experiment_key", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("position", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("packed", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("experiment_key", "number", "position", name=op.f("pk_recording_parts")),
    )
