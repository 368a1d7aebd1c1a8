"""Keep how far the looks of a run that may stop early have got."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("looks", sa.Text()))
