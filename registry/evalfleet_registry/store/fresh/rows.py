"""Finding an experiment's fresh trials, and what they have cost."""

from sqlalchemy import Connection, select

from evalfleet_core.model.scalars import Status
from evalfleet_registry.store.experiments import rows
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import experiments

_C = experiments.c


def of(conn: Connection, parent: ExperimentRow, status: Status | None = None) -> list[ExperimentRow]:
    """Return, in order, the experiments of fresh trials that were run for this one."""
    if parent.parent_id or parent.trials_left:
        return []
    query = select(experiments).where(_C.parent_id == parent.id).order_by(_C.key)
    return list(map(ExperimentRow.of, conn.execute(query.where(_C.status == status) if status else query)))


def running(conn: Connection, parent: ExperimentRow) -> list[ExperimentRow]:
    """Lock and return those that have yet to end. The parent is locked first."""
    locked = (rows.get(conn, row.id, lock=True) for row in of(conn, parent, "running"))
    return [row for row in locked if row.status == "running"]


def whole_cost_usd(conn: Connection, parent: ExperimentRow) -> float:
    """Return the cost of the experiment, or of its whole suite, with all fresh trials."""
    own = _C.suite_id == parent.suite_id if parent.suite_id else _C.id == parent.id
    for_them = _C.parent_id.in_(select(_C.id).where(own).correlate(None))
    return float(
        sum(sums.get("cost_usd", 0) for sums in conn.scalars(select(_C.tally).where(own | for_them)))
    )
