"""PostgreSQL's upkeep that cannot wait for autovacuum, which comes at most once a minute."""

from contextlib import suppress

from sqlalchemy.exc import DBAPIError

from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments.rows import ExperimentRow

_ANALYZE_FROM_TRIALS = 1000
_VACUUM_EVERY_TRIALS = 4000


def after_dispatch(database: Database, experiment: ExperimentRow, sent: int) -> None:
    """`experiment` is as it was before those trials were sent."""
    if database.file or not sent:
        return
    if experiment.next_number == 0 and experiment.total >= _ANALYZE_FROM_TRIALS:
        # A planner that has not seen the new cases expects one, and would scan them all for each claim.
        _run(database, "ANALYZE (SKIP_LOCKED) cases (experiment_key, position, case_id)")
    if experiment.next_number % _VACUUM_EVERY_TRIALS + sent >= _VACUUM_EVERY_TRIALS:
        # Each trial leaves dead rows, which every later dispatch and heartbeat would step over.
        _run(database, "VACUUM (SKIP_LOCKED, TRUNCATE false) leases")


def _run(database: Database, statement: str) -> None:
    """A failure costs only speed."""
    with suppress(DBAPIError), database.engine.connect() as conn:
        conn.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql(statement)
