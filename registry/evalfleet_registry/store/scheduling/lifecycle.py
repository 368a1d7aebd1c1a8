"""An experiment's changes of state: created, sealed, paused, resumed, and ended for good."""

import re

from sqlalchemy import Connection, delete, func, select, update

from evalfleet_core.model.experiments import CaseBatch, Experiment, Failure, NewExperiment, Takeover
from evalfleet_core.model.scalars import Status
from evalfleet_registry.refusals import Conflict, Invalid
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database, now, upsert
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments import scorers, spending, tally, webhooks
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import breakdown
from evalfleet_registry.store.scheduling import workers
from evalfleet_registry.store.schema import cases, leases, load_failures
from evalfleet_registry.store.schema.fleet import backlog

MAX_TRIALS = 2**31 - 1


def create(conn: Connection, workspace_id: str, new: NewExperiment) -> None:
    if not re.fullmatch(r"experiment_[0-9a-z]{26}", new["experiment_id"]):
        raise Invalid("An experiment's id is `experiment_` and 26 lower-case letters and digits.")
    moment = now(conn)
    insert = upsert(conn, schema.experiments).values(
        id=new["experiment_id"],
        workspace_id=workspace_id,
        name=new["experiment_id"],
        title=new["name"],
        status="running",
        config=new["config"],
        subject_kind=new.get("subject_kind"),
        subject_id=new.get("subject_id"),
        plan=new["plan"],
        baseline_experiment_id=new["plan"].get("gates", {}).get("baseline"),
        scorers=scorers.pin(conn, workspace_id, new["name"], new["scorers"]),
        driver=new["driver"],
        driver_id=new["driver_id"],
        concurrency=new["concurrency"],
        max_cost_usd=new.get("max_cost_usd"),
        tally=tally.empty(),
        created_at=moment,
        updated_at=moment,
    )
    conn.execute(insert.on_conflict_do_nothing())


def add_cases(conn: Connection, experiment: ExperimentRow, batch: CaseBatch) -> None:
    _require_plan(experiment)
    if experiment.sealed:
        raise Conflict(f"The cases of {experiment.id} are pinned.")
    rows = [
        {"experiment_key": experiment.key, "position": position, "case_id": case_id, "body": body}
        for position, (case_id, body) in enumerate(batch["cases"], batch["start"])
    ]
    if rows:
        conn.execute(upsert(conn, cases).on_conflict_do_nothing(), rows)


def seal(conn: Connection, experiment: ExperimentRow, case_count: int) -> None:
    """Let the experiment be dispatched, if all its cases have arrived."""
    _require_plan(experiment)
    stored, last = conn.execute(
        select(func.count(), func.max(cases.c.position)).where(cases.c.experiment_key == experiment.key)
    ).one()
    if (stored, last) != (case_count, case_count - 1):
        raise Conflict(f"{experiment.id} should have {case_count} cases with distinct ids, and has {stored}.")
    total = case_count * experiment.plan["trials"]
    if total > MAX_TRIALS:
        raise Invalid(f"An experiment has at most {MAX_TRIALS:,} trials, and this one would have {total:,}.")
    experiments.change(conn, experiment, sealed=True, total=total)


def pause(conn: Connection, experiment: ExperimentRow, reason: str) -> None:
    """Start no more trials. Those that are running may still commit."""
    _require_plan(experiment)
    experiments.change(conn, experiment, paused=reason)
    _recall(conn, experiment)


def resume(conn: Connection, experiment: ExperimentRow, takeover: Takeover) -> None:
    """Clear a pause, and hand the experiment to a new driver if its last one is dead."""
    _require_plan(experiment)
    if not experiment.sealed:
        raise Conflict(f"{experiment.id} was interrupted before its cases were stored. Run the eval again.")
    if takeover["driver_id"] != experiment.driver_id:
        if takeover["dead_driver_id"] != experiment.driver_id and workers.serving(
            conn, experiment, now(conn)
        ):
            driver = (
                "the standing fleet" if experiment.driver == "fleet" else f"process {experiment.driver_id}"
            )
            raise Conflict(f"{experiment.id} is still being run by {driver}.", "driver_alive")
        conn.execute(update(leases).where(leases.c.experiment_key == experiment.key).values(state="due"))
        experiments.change(conn, experiment, finalizer_expires_at=0)
    conn.execute(delete(load_failures).where(load_failures.c.experiment_key == experiment.key))
    max_cost_usd = takeover.get("max_cost_usd") or experiment.max_cost_usd
    experiments.change(
        conn,
        experiment,
        paused=spending.reason_to_pause(experiment.tally, max_cost_usd, experiment.total - experiment.done),
        max_cost_usd=max_cost_usd,
        driver=takeover["driver"],
        driver_id=takeover["driver_id"],
        concurrency=takeover["concurrency"] or experiment.concurrency,
    )


def fail(conn: Connection, experiment: ExperimentRow, failure: Failure) -> None:
    _freeze(conn, experiment, "failed", failure=failure)
    breakdown.keep_if_small(conn, experiments.get(conn, experiment.id))


def end(database: Database, workspace_id: str, experiment_id: str, failure: Failure | None) -> Experiment:
    """Complete or fail the experiment, unless it has ended already.

    The summary is derived outside any lock, since it reads every result: before completing, when no result can
    be added, and after failing.
    """
    figures = None
    with database.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace_id)
        if experiment.status == "running" and failure is None:
            if not experiment.sealed or experiment.done < experiment.total:
                raise Conflict(f"{experiment.id} has trials without a result, so it cannot be completed.")
            figures = breakdown.derive(conn, experiment)
    with database.write() as conn:
        experiment = experiments.get(conn, experiment_id, lock=True)
        if experiment.status == "running":
            _freeze(conn, experiment, "failed" if failure else "completed", failure=failure)
            if figures:
                breakdown.keep(conn, experiment, figures)
    breakdown.settle(database, workspace_id, experiment_id)
    with database.read() as conn:
        return experiments.view_with_summary(conn, experiments.get(conn, experiment_id))


def _freeze(conn: Connection, experiment: ExperimentRow, status: Status, **values: object) -> None:
    moment = now(conn)
    experiments.change(
        conn, experiment, status=status, paused=None, finished_at=moment, updated_at=moment, **values
    )
    webhooks.owe(conn, experiment.id)
    for table in (leases, load_failures, backlog):
        conn.execute(delete(table).where(table.c.experiment_key == experiment.key))


def _recall(conn: Connection, experiment: ExperimentRow) -> None:
    """Make the tasks that are waiting in the broker no-ops."""
    waiting = (leases.c.experiment_key == experiment.key, leases.c.state == "sent")
    conn.execute(update(leases).where(*waiting).values(state="due"))


def _require_plan(experiment: ExperimentRow) -> None:
    experiments.require_running(experiment)
    if experiment.plan is None:
        raise Conflict(f"{experiment.id} is run by an outside client, and only that client can drive it.")
