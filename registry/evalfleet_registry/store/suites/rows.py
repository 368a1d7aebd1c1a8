"""Finding, locking and describing suites. Nearly all of a suite's state is its experiments'."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, delete, select, update

from evalfleet_core.model.scalars import Status
from evalfleet_core.suites.model import Suite
from evalfleet_core.suites.verdict import SuiteVerdict, suite_verdict
from evalfleet_registry.refusals import Invalid, NotFound
from evalfleet_registry.store import schema
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments import webhooks
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import suites


class SuiteRow(NamedTuple):
    """A suite as the store holds it: the columns of `schema.suites`, in their order."""

    id: str
    workspace_id: str
    created_at: float
    sealed: bool
    announced: bool
    verdict: SuiteVerdict | None


def get(conn: Connection, suite_id: str, workspace_id: str | None = None, *, lock: bool = False) -> SuiteRow:
    """Return a suite. Whoever takes its `lock` does so before that of any experiment."""
    query = select(suites).where(suites.c.id == suite_id)
    row = conn.execute(query.with_for_update() if lock else query).first()
    if row is None or workspace_id not in (None, row.workspace_id):
        raise NotFound(f"There is no suite {suite_id!r}.")
    return SuiteRow._make(row)


def find(conn: Connection, workspace_id: str, reference: str) -> SuiteRow:
    """Find a suite by its id, or a unique prefix of it. One whose start was killed at once is empty, and not found."""
    is_used = select(schema.experiments.c.key).where(schema.experiments.c.suite_id == suites.c.id).exists()
    matching = suites.c.workspace_id == workspace_id, suites.c.id.startswith(reference, autoescape=True)
    rows = conn.execute(select(suites).where(*matching, is_used).limit(3)).all()
    if not rows:
        raise NotFound(f"No suite matches {reference!r} in {workspace_id}. `evalfleet list` shows them.")
    if len(rows) > 1:
        raise Invalid(f"{reference!r} matches several suites: {', '.join(row.id for row in rows)}.")
    return SuiteRow._make(rows[0])


def change(conn: Connection, suite: SuiteRow, **values: object) -> None:
    conn.execute(update(suites).where(suites.c.id == suite.id).values(values))


def everything(conn: Connection, suite_id: str, status: Status | None = None) -> list[ExperimentRow]:
    """Return, in order, all that runs in the suite: its members, their baselines' rescores and fresh trials."""
    c = schema.experiments.c
    query = select(schema.experiments).where(c.suite_id == suite_id).order_by(c.key)
    return list(map(ExperimentRow.of, conn.execute(query.where(c.status == status) if status else query)))


def members(conn: Connection, suite_id: str) -> list[ExperimentRow]:
    """Return, in order, the experiments that the suite is judged by."""
    return [row for row in everything(conn, suite_id) if is_member(row)]


def remove_if_empty(conn: Connection, suite_id: str) -> None:
    if not everything(conn, suite_id):
        conn.execute(delete(suites).where(suites.c.id == suite_id))
        webhooks.settle(conn, suite_id)


def lock_window(conn: Connection, experiment: ExperimentRow) -> set[int]:
    """Keep other drivers from dispatching the experiment's suite, and return the keys of the rest of it.

    Outside a suite, the fresh trials of one experiment share a window in the same way.
    """
    if experiment.suite_id is None:
        if experiment.parent_id is None:
            return set()
        experiments.get(conn, experiment.parent_id, lock=True)
        c = schema.experiments.c
        return set(
            conn.scalars(select(c.key).where(c.parent_id == experiment.parent_id, c.key != experiment.key))
        )
    get(conn, experiment.suite_id, lock=True)
    return set(conn.scalars(_of_the_rest(experiment, schema.experiments.c.key)))


def cost_usd(conn: Connection, experiment: ExperimentRow) -> float:
    """Return what counts against the experiment's cap: its own cost, and that of the rest of its suite.

    Fresh trials count with the experiment that they are for, and with its other fresh trials.
    """
    c = schema.experiments.c
    if not experiment.suite_id and (experiment.parent_id or experiment.done == experiment.total):
        rest_usd = family_cost_usd(conn, experiment.parent_id or experiment.id, c.key != experiment.key)
        return rest_usd + experiment.tally.get("cost_usd", 0)
    begun = (c.next_number > 0) | (c.done > 0)
    rest = conn.scalars(_of_the_rest(experiment, c.tally).where(begun)) if experiment.suite_id else ()
    return float(sum(sums.get("cost_usd", 0) for sums in (experiment.tally, *rest)))


def family_cost_usd(conn: Connection, parent_id: str, *where: ColumnElement[bool]) -> float:
    """Return the cost of an experiment and its fresh trials."""
    c = schema.experiments.c
    tallies = conn.scalars(select(c.tally).where((c.id == parent_id) | (c.parent_id == parent_id), *where))
    return float(sum(sums.get("cost_usd", 0) for sums in tallies))


def _of_the_rest(experiment: ExperimentRow, column: ColumnElement[Any]) -> Select[Any]:
    c = schema.experiments.c
    return select(column).where(c.suite_id == experiment.suite_id, c.key != experiment.key)


def view(conn: Connection, suite: SuiteRow, *, summary: bool = True) -> Suite:
    rows = everything(conn, suite.id)
    found = view_of(suite, rows)
    if summary:
        found["experiments"] = [experiments.view_with_summary(conn, row) for row in filter(is_member, rows)]
    return found


def view_of(suite: SuiteRow, rows: Sequence[ExperimentRow]) -> Suite:
    """Describe a suite from `everything` in it. An unfinished experiment is given no summary."""
    own = list(filter(is_member, rows))
    found = list(map(experiments.view, own))
    rescores = [row.tally for row in rows if not row.parent_id and not _calls_agent(row)]
    return {
        "suite_id": suite.id,
        "status": _status(own),
        "verdict": suite.verdict or suite_verdict(found),
        "experiments": found,
        "rescores_usd": sum(
            max(0, sums.get("cost_usd", 0) - sums.get("carried_usd", 0)) for sums in rescores
        ),
    }


def is_member(row: ExperimentRow) -> bool:
    replaced = row.failure and "continued_as" in row.failure
    return not (replaced or row.parent_id) and _calls_agent(row)


def _calls_agent(row: ExperimentRow) -> bool:
    source = row.required_plan.get("source")
    return source is None or source["calls_agent"]


def _status(rows: Iterable[ExperimentRow]) -> Status:
    statuses = {row.status for row in rows}
    return "running" if "running" in statuses else "failed" if "failed" in statuses else "completed"
