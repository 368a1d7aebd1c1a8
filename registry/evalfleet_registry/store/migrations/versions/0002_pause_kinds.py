"""Give each pause a kind, and mark the load failures that came of a full disk.

Before this revision only the wording told them apart, so this is the one place that reads it.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("pause_kind", sa.Text()))
    op.add_column(
        "load_failures", sa.Column("no_room", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    # Both messages are stored as JSON strings, hence the opening quotes.
    op.execute("""
        UPDATE experiments SET pause_kind = CASE
            WHEN paused LIKE '"The cost has reached %' THEN 'cost_cap'
            WHEN paused LIKE '"The store''s disk is full, %' THEN 'disk_full'
            WHEN paused LIKE '"The store''s disk is full: %' THEN 'disk_nearly_full'
            WHEN paused LIKE '"The disk of worker %' THEN 'worker_disk_full'
            ELSE 'asked'
        END WHERE paused IS NOT NULL
    """)
    # ENOSPC, and EDQUOT on Linux and on macOS.
    full = " OR ".join(f"error LIKE '%[Errno {number}]%'" for number in (28, 122, 69))
    op.execute(f"UPDATE load_failures SET no_room = TRUE WHERE {full}")
