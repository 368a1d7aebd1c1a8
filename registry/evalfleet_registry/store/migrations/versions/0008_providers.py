"""Keep what is known of each model's provider, and which one an experiment waits for."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("provider_wait", sa.Text()))
    op.add_column(
        "experiments", sa.Column("provider_wait_at", sa.Double(), nullable=False, server_default="0")
    )
    op.add_column("experiments", sa.Column("probe", sa.Text()))
    op.create_table(
        "providers",
        sa.Column("workspace_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("asked_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("workspace_id", "name", name=op.f("pk_providers")),
    )
