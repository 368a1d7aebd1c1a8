"""Deleting an ended experiment for good. The verdicts that used it stay."""

from collections.abc import Iterator, Sequence

from sqlalchemy import Connection, Delete, delete, func, select

from evalfleet_core.model.deletion import Deletion
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store import schema
from evalfleet_registry.store.db import scrubbing
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments import snapshots
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.suites import rows as suites
from evalfleet_registry.store.verdicts import judging, lineage
from evalfleet_registry.store.verdicts.history import History

OWNER_COLUMNS = {
    "experiment_key": "key",
    "baseline_key": "key",
    "candidate_key": "key",
    "experiment_id": "id",
}
"""A row of any table goes with the experiment that one of these columns names, by that field of its own."""


def plan(database: Database, workspace_id: str, experiment_id: str) -> Deletion:
    """Say what deleting the experiment would do, or refuse. Whatever is yet to be decided from it is stored."""
    with database.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace_id)
        _require_unneeded(conn, experiment, _others(conn, experiment))
    History(database, workspace_id, experiment.title).settle()
    with database.read() as conn:
        experiment, others = experiments.get(conn, experiment_id), _others(conn, experiment)
        traces = conn.execute(select(func.count()).where(schema.traces.c.experiment_key == experiment.key))
        trace_count = traces.scalar_one()
    baseline_of = [judging.settled(database, run).id for run in others if experiment.id in _baselines(run)]
    passing = {run.title for run in others if _is_eligible(run)}
    return {
        "experiment_id": experiment.id,
        "name": experiment.title,
        "results": experiment.done,
        "traces": trace_count,
        "baseline_of": baseline_of,
        "anchor_of": [
            run.id for run in others if experiment.id in _anchor(run) and run.id not in baseline_of
        ],
        "source_of": [run.id for run in others if _source(run) == experiment.id],
        "is_last_baseline": _is_eligible(experiment) and experiment.title not in passing,
    }


def remove(database: Database, workspace_id: str, experiment_id: str) -> None:
    """Remove the experiment's rows, all or none. Its bytes stay in the store's files until `scrub`."""
    plan(database, workspace_id, experiment_id)
    with database.write() as conn:
        if suite_id := experiments.get(conn, experiment_id, workspace_id).suite_id:
            suite = suites.get(conn, suite_id, lock=True)
            suites.change(conn, suite, verdict=suites.view(conn, suite, summary=False)["verdict"])
        experiment = experiments.get(conn, experiment_id, workspace_id, lock=True)
        others = _others(conn, experiment)
        _require_unneeded(conn, experiment, others)
        scrubbing.owe(conn)
        _hand_on_place(conn, experiment, others)
        _remove_sessions(conn, experiment)
        for row in (*_fresh_trials(experiment, others), experiment):
            for statement in _deletes(row):
                conn.execute(statement)
        _remove_scorers(conn, experiment)
        _keep_acceptances_in_the_past(conn)
        if suite_id:
            suites.remove_if_empty(conn, suite_id)


def scrub(database: Database) -> None:
    """Free the code that no experiment uses any more, and clear what was deleted out of the store's files."""
    snapshots.free_unused(database)
    scrubbing.scrub(database)


def _others(conn: Connection, experiment: ExperimentRow) -> list[ExperimentRow]:
    c = schema.experiments.c
    query = select(schema.experiments).where(
        c.workspace_id == experiment.workspace_id, c.key != experiment.key
    )
    return [ExperimentRow.of(row) for row in conn.execute(query.order_by(c.key))]


def _fresh_trials(experiment: ExperimentRow, others: Sequence[ExperimentRow]) -> list[ExperimentRow]:
    """Return the fresh trials that were run for it, and those that hold its code and config."""
    marks = [(run, run.required_plan["fresh"]) for run in others if run.parent_id]
    return [run for run, fresh in marks if experiment.id in (fresh["of"], *fresh["sources"])]


def _baselines(run: ExperimentRow) -> tuple[str | None, str | None]:
    """Return the baseline that the run pinned, and the one that its verdict used, where a rescore failed."""
    return run.baseline_experiment_id, run.verdict["baseline"] if run.verdict else None


def _anchor(run: ExperimentRow) -> list[str]:
    return judging.pinned_terms(run).gates.get("anchor", [])


def _source(run: ExperimentRow) -> str | None:
    source = run.plan.get("source") if run.plan else None
    return source["experiment_id"] if source else None


def _is_eligible(run: ExperimentRow) -> bool:
    return bool(run.standing and run.standing["eligible"] and not run.archived)


def _require_unneeded(conn: Connection, experiment: ExperimentRow, others: Sequence[ExperimentRow]) -> None:
    if experiment.parent_id:
        raise Conflict(
            f"{experiment.id} holds fresh trials of {experiment.parent_id}, and is deleted with it."
        )
    waiting = {run.id for run in others if run.status == "running"}
    if needing := waiting.intersection(run.parent_id for run in _fresh_trials(experiment, others)):
        raise Conflict(
            f"{min(needing)} has not ended, and needs {experiment.id}. Let it finish, or cancel it."
        )
    if experiment.suite_id and suites.everything(conn, experiment.suite_id, "running"):
        raise Conflict(
            f"{experiment.suite_id} has not ended. End it first with `evalfleet cancel {experiment.suite_id}`."
        )
    if experiment.status == "running":
        raise Conflict(
            f"{experiment.id} has not ended. End it first with `evalfleet cancel {experiment.id}`."
        )
    for run in (run for run in others if run.status == "running"):
        sources = [one.id for one in lineage.line(conn, run)]
        if experiment.id in (*_baselines(run), *_anchor(run), *sources, run.plan and run.plan.get("reuse")):
            raise Conflict(
                f"{run.id} has not ended, and needs {experiment.id}. Let it finish, "
                f"or end it with `evalfleet cancel {run.id}`."
            )


def _deletes(experiment: ExperimentRow) -> Iterator[Delete]:
    for table in reversed(schema.metadata.sorted_tables):
        for name in OWNER_COLUMNS.keys() & table.c.keys():
            yield delete(table).where(table.c[name] == getattr(experiment, OWNER_COLUMNS[name]))
    yield delete(schema.experiments).where(schema.experiments.c.key == experiment.key)


def _hand_on_place(conn: Connection, experiment: ExperimentRow, others: Sequence[ExperimentRow]) -> None:
    """Keep its retries and rescores where they stand among baselines, or an old run's would count as the latest."""
    for run in others:
        if run.standing and _source(run) and experiment.id in (one.id for one in lineage.line(conn, run)):
            place = {"accepted_after_key": lineage.origin(conn, run).key}
            experiments.change(conn, run, standing={**place, **run.standing})


def _keep_acceptances_in_the_past(conn: Connection) -> None:
    """SQLite gives the highest keys out again, and a run that gets one must count as later than any acceptance."""
    c = schema.experiments.c
    last_key = conn.scalar(select(func.max(c.key)))
    for run in map(
        ExperimentRow.of, conn.execute(select(schema.experiments).where(c.standing.is_not(None))).all()
    ):
        if run.standing and run.standing.get("accepted_after_key", 0) > (last_key or 0):
            experiments.change(conn, run, standing={**run.standing, "accepted_after_key": last_key})


def _remove_sessions(conn: Connection, experiment: ExperimentRow) -> None:
    c, sessions = schema.outside_results.c, schema.sessions
    own = select(c.session_id).where(c.experiment_key == experiment.key)
    others = select(c.session_id).where(c.experiment_key != experiment.key)
    alone = sessions.c.id.in_(own.except_(others))
    conn.execute(delete(sessions).where(sessions.c.workspace_id == experiment.workspace_id, alone))


def _remove_scorers(conn: Connection, experiment: ExperimentRow) -> None:
    """Remove the scorers that only it pinned. Those that a harness registered on their own have an envelope."""
    c, pinned = schema.scorers.c, [scorer["scorer_id"] for scorer in experiment.scorers]
    # Locked in the order in which a run that is starting locks them, and before their users are looked for.
    query = select(c.id, c.key).where(c.id.in_(pinned), c.envelope.is_(None)).order_by(c.name)
    keys: dict[str, int] = dict(conn.execute(query.with_for_update()).all())
    used = {scorer["scorer_id"] for run in _others(conn, experiment) for scorer in run.scorers}
    unused = [key for scorer_id, key in keys.items() if scorer_id not in used]
    conn.execute(delete(schema.scorer_versions).where(schema.scorer_versions.c.scorer_key.in_(unused)))
    conn.execute(delete(schema.scorers).where(c.key.in_(unused)))
