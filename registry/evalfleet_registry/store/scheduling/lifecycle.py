"""An experiment's changes of state: created, sealed, paused, resumed, and ended for good."""

import re
from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import Connection, delete, func, select, update

from evalfleet_core.gates.stopping import looks
from evalfleet_core.model.experiments import (
    CaseBatch,
    Experiment,
    Failure,
    NewExperiment,
    PauseKind,
    Plan,
    Takeover,
)
from evalfleet_core.model.summary import TaskMetrics
from evalfleet_registry.refusals import Conflict, Invalid, NotFound
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database, DiskFull, now, upsert
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments import scorers, snapshots, tally, webhooks
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.fresh import confirming
from evalfleet_registry.store.fresh import rows as fresh
from evalfleet_registry.store.fresh.drawing import Pending
from evalfleet_registry.store.health import exclusions, sickness
from evalfleet_registry.store.reports import breakdown
from evalfleet_registry.store.scheduling import policy, progress, workers
from evalfleet_registry.store.schema import backlog, cases, leases
from evalfleet_registry.store.suites import rows as suites
from evalfleet_registry.store.verdicts import judging

MAX_TRIALS = 2**31 - 1


def create(conn: Connection, workspace_id: str, new: NewExperiment) -> None:
    if not re.fullmatch(r"experiment_[0-9a-z]{26}", new["experiment_id"]):
        raise Invalid("An experiment's id is `experiment_` and 26 lower-case letters and digits.")
    gates = new["plan"].get("gates", {})
    for named in filter(None, [gates.get("baseline"), *gates.get("anchor", ())]):
        experiments.get(conn, named, workspace_id)  # Refused now, and not when its verdict is due.
    if suite_id := new.get("suite_id"):
        suites.get(conn, suite_id, workspace_id)
    if code := new["plan"]["code"]:
        snapshots.use(conn, code["digest"])
    moment = now(conn)
    insert = upsert(conn, schema.experiments).values(
        id=new["experiment_id"],
        workspace_id=workspace_id,
        name=new["experiment_id"],
        title=new["name"],
        suite_id=suite_id,
        status="running",
        config=new["config"],
        subject_kind=new.get("subject_kind"),
        subject_id=new.get("subject_id"),
        plan=new["plan"],
        baseline_experiment_id=gates.get("baseline"),
        scorers=scorers.pin(conn, workspace_id, new["name"], new["scorers"]),
        driver=new["driver"],
        driver_id=new["driver_id"],
        concurrency=new["concurrency"],
        max_cost_usd=new.get("max_cost_usd"),
        tally=tally.empty(new["plan"]["trials"], new["scorers"]),
        created_at=moment,
        updated_at=moment,
    )
    conn.execute(insert.on_conflict_do_nothing())


def add_cases(conn: Connection, experiment: ExperimentRow, batch: CaseBatch) -> None:
    _running_plan(experiment)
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
    plan = _running_plan(experiment)
    counts = select(func.count(), func.max(cases.c.position)).where(cases.c.experiment_key == experiment.key)
    stored, last = conn.execute(counts).one()
    if (stored, last) != (case_count, case_count - 1):
        raise Conflict(f"{experiment.id} should have {case_count} cases with distinct ids, and has {stored}.")
    total = case_count * plan["trials"]
    if total > MAX_TRIALS:
        raise Invalid(f"An experiment has at most {MAX_TRIALS:,} trials, and this one would have {total:,}.")
    planned = None if "source" in plan else looks.first(plan.get("gates", {}), case_count, plan["trials"])
    if planned and not experiment.sealed:
        # A case's trials are a round apart, so the tally cannot keep each case open until it has them all.
        experiments.change(conn, experiment, looks=planned, tally=tally.empty())
    experiments.change(conn, experiment, sealed=True, total=total, driven_at=now(conn))


def pause(conn: Connection, experiment: ExperimentRow, message: str, kind: PauseKind = "asked") -> None:
    """Start no more trials: tasks that wait in the broker will do nothing. Running trials may still commit."""
    _running_plan(experiment)
    experiments.change(conn, experiment, paused=message, pause_kind=kind)
    waiting = (leases.c.experiment_key == experiment.key, leases.c.state == "sent")
    conn.execute(update(leases).where(*waiting).values(state="due"))
    for batch in fresh.running(conn, experiment):
        if batch.pause_kind in (None, "provider"):
            pause(conn, batch, message, kind)


def hold_to_max_cost(conn: Connection, experiment: ExperimentRow) -> bool:
    """Pause at the cost cap, or lift that pause if the trials in flight were the last. Say whether the cap holds."""
    cost_usd = 0 if experiment.max_cost_usd is None else suites.cost_usd(conn, experiment)
    capped = policy.cost_pause(cost_usd, experiment.max_cost_usd, experiment.trials_left)
    if capped and experiment.paused is None:
        pause(conn, experiment, *capped)
    elif not capped and experiment.pause_kind == "cost_cap":
        experiments.change(conn, experiment, paused=None, pause_kind=None)
    return capped is not None


def note_finalizer(conn: Connection, experiment: ExperimentRow, error: str | None) -> None:
    """Count a try of the finalizer as it begins, or keep the error with which one ended."""
    if experiment.status == "running":
        noted = {"finalizer_error": error} if error else {"finalizer_tries": experiment.finalizer_tries + 1}
        experiments.change(conn, experiment, **noted)


def pause_as_full(database: Database, experiment_ids: Iterable[str]) -> None:
    """Pause experiments whose results found no room. A pause rewrites one row, which often still fits."""
    for experiment_id in experiment_ids:
        with suppress(DiskFull, NotFound), database.write() as conn:
            experiment = experiments.get(conn, experiment_id, lock=True)
            if experiment.status == "running" and experiment.pause_kind != "disk_full":
                pause(conn, experiment, *policy.DISK_FULL)


def resume(conn: Connection, experiment: ExperimentRow, takeover: Takeover) -> None:
    """Clear any pause but that of a cost cap which still holds, and replace a driver that is dead."""
    _running_plan(experiment)
    if not experiment.sealed:
        raise Conflict(f"{experiment.id} was interrupted before its cases were stored. Run the eval again.")
    if experiment.suite_id and not suites.get(conn, experiment.suite_id).sealed:
        raise Conflict(f"{experiment.suite_id} was interrupted before all of it was stored. Run it again.")
    if takeover["driver_id"] != experiment.driver_id:
        known_dead = takeover["dead_driver_id"] == experiment.driver_id
        if not known_dead and workers.serving(conn, experiment, now(conn)):
            who = "the standing fleet" if experiment.driver == "fleet" else f"process {experiment.driver_id}"
            raise Conflict(f"{experiment.id} is still being run by {who}.", "driver_alive")
        conn.execute(update(leases).where(leases.c.experiment_key == experiment.key).values(state="due"))
        experiments.change(conn, experiment, finalizer_expires_at=0)
    exclusions.retry_all(experiment.health, now(conn))
    if experiment.pause_kind == "no_able_worker":
        sickness.trust_suspects(experiment.health)
    experiments.change(
        conn,
        experiment,
        paused=None,
        pause_kind=None,
        health=experiment.health,
        finalizer_tries=0,
        finalizer_error=None,
        driven_at=now(conn),
        max_cost_usd=takeover.get("max_cost_usd") or experiment.max_cost_usd,
        driver=takeover["driver"],
        driver_id=takeover["driver_id"],
        concurrency=takeover["concurrency"] or experiment.concurrency,
    )
    hold_to_max_cost(conn, experiments.get(conn, experiment.id))
    for batch in fresh.running(conn, experiment):
        resume(conn, batch, takeover)


def fail(conn: Connection, experiment: ExperimentRow, failure: Failure) -> None:
    _freeze(conn, experiment, failure)
    breakdown.keep_if_small(conn, experiments.get(conn, experiment.id))


def end(
    database: Database,
    workspace_id: str,
    experiment_id: str,
    failure: Failure | None,
    metrics: TaskMetrics | None = None,
) -> Experiment:
    """Complete or fail the experiment, unless it has ended already.

    The summary and the verdict are derived outside any lock, since they read every result: before completing,
    when no result can be added, and after failing. So a completed experiment is never seen without them.
    One whose verdict needs fresh trials goes on running, and is ended again once they have.
    """
    figures = verdict = None
    with database.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace_id)
        if experiment.status == "running" and failure is None:
            if not experiment.sealed or experiment.trials_left or experiment.awaits_look:
                raise Conflict(f"{experiment.id} has trials without a result, so it cannot be completed.")
            if awaited := awaited_baseline(conn, experiment):
                raise Conflict(
                    f"{experiment.id} cannot be judged until its baseline, {awaited.id}, has ended."
                )
            figures = breakdown.derive(conn, experiment)
            figures = figures._replace(summary={**figures.summary, **(metrics or {})})
    if figures:
        try:
            completed = experiment._replace(status="completed", summary=figures.summary)
            verdict = confirming.verdict_of(database, completed)
        except Pending:
            return experiments.view(experiment, figures.summary)
    with database.write() as conn:
        experiment = experiments.get(conn, experiment_id, lock=True)
        if experiment.status == "running":
            _freeze(conn, experiment, failure)
            if figures:
                breakdown.keep(conn, experiment, figures)
                experiments.change(conn, experiment, verdict=verdict)
    breakdown.settle(database, workspace_id, experiment_id)
    with database.read() as conn:
        return experiments.view_with_summary(conn, experiments.get(conn, experiment_id))


def awaited_baseline(conn: Connection, experiment: ExperimentRow) -> ExperimentRow | None:
    """Return the experiment's baseline if that is a rescore which has yet to end."""
    baseline = judging.pinned_baseline(conn, experiment)
    return baseline if baseline and baseline.status == "running" else None


def _freeze(conn: Connection, experiment: ExperimentRow, failure: Failure | None) -> None:
    moment = now(conn)
    ending = {"status": "failed" if failure else "completed", "failure": failure, "finished_at": moment}
    if progress.settle_all(conn, experiment):
        experiments.change(conn, experiment, tally=experiment.tally)
    experiments.change(conn, experiment, paused=None, pause_kind=None, updated_at=moment, **ending)
    if not experiment.parent_id:
        webhooks.owe(conn, experiment.id)
    for batch in fresh.running(conn, experiment):
        fail(conn, batch, {"reason": f"{experiment.id} has ended.", "case_ids": []})
    for table in (leases, backlog):
        conn.execute(delete(table).where(table.c.experiment_key == experiment.key))


def _running_plan(experiment: ExperimentRow) -> Plan:
    """Return the plan, or refuse an experiment that has ended or that an outside harness runs."""
    experiments.require_running(experiment)
    return experiment.required_plan
