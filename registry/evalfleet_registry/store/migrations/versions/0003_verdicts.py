"""Give each experiment a place for its verdict, and for its standing as a baseline.

Those that have ended get both when they are first needed, since that may take a pass over their results.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("verdict", sa.Text()))
    op.add_column("experiments", sa.Column("standing", sa.Text()))
