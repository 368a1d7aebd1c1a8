"""How much of the largest tables PostgreSQL's ANALYZE reads.

It holds 300 whole rows in memory for each unit of a table's highest statistics target, which by default
is 100. A new column of these tables needs its target too.
"""

from sqlalchemy import Connection

from evalfleet_registry.store.schema.data import cases
from evalfleet_registry.store.schema.evidence import results, traces

# Cases are narrow, and a claim's plan depends on a new experiment's being in the sample.
_TARGETS = {cases: 20, results: 5, traces: 5}


def limit_samples(conn: Connection) -> None:
    if conn.dialect.name == "postgresql":
        for table, target in _TARGETS.items():
            changes = ", ".join(f'ALTER "{column.name}" SET STATISTICS {target}' for column in table.columns)
            conn.exec_driver_sql(f"ALTER TABLE {table.name} {changes}")
