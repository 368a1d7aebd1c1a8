"""Keep what an experiment knows of its workers in its own row, and a provisional failure in its trial's lease.

Load failures are dropped, not carried over: a worker that still has one reports it again.
"""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("health", sa.Text(), nullable=False, server_default="{}"))
    op.add_column("leases", sa.Column("provisional", sa.Text()))
    op.drop_table("load_failures")
