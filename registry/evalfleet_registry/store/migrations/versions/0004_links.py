"""Keep what says why a run is stalled, count the finalizer's tries, and take an upload in parts."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("driven_at", sa.Double(), nullable=False, server_default="0"))
    op.add_column("experiments", sa.Column("broker_error", sa.Text()))
    op.add_column(
        "experiments", sa.Column("finalizer_tries", sa.Integer(), nullable=False, server_default="0")
    )
    op.add_column("experiments", sa.Column("finalizer_error", sa.Text()))
    op.add_column("workers", sa.Column("broker_error", sa.Text()))
    op.create_table(
        "upload_parts",
        sa.Column("upload_id", sa.Text(), nullable=False),
        sa.Column("start", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("upload_id", "start", name=op.f("pk_upload_parts")),
    )
