"""Give traces and long evidence a place for their compressed form. Those that are stored stay as they are."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    for table, name, kind in (
        ("results", "evidence_rest", sa.LargeBinary()),
        ("results", "evidence_bytes", sa.Integer()),
        ("traces", "packed", sa.LargeBinary()),
        ("traces", "whole_bytes", sa.BigInteger()),
        ("traces", "result_number", sa.Integer()),
    ):
        op.add_column(table, sa.Column(name, kind))
        if op.get_bind().dialect.name == "postgresql":
            op.execute(f"ALTER TABLE {table} ALTER {name} SET STATISTICS 5")
