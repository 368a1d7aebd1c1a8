"""Dispatch finds, atomically, the trials that are due. Starting, resuming and recovering are all this one step."""

import json
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update
from sqlalchemy.exc import DBAPIError

from evalfleet_core.base.ids import new_span_id
from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import Dispatch, Pause, SentTrial
from evalfleet_core.model.results import Evidence, Measurements
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.model_calls import no_usage
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.results import NewResult
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import lifecycle, policy, sync, workers
from evalfleet_registry.store.scheduling.policy import Clock, Lease, Worker
from evalfleet_registry.store.schema import backlog, leases, load_failures
from evalfleet_registry.store.traces import codec

_ANALYZE_FROM_TRIALS = 1000
_VACUUM_EVERY_TRIALS = 4000

_OWN = leases.c.experiment_key == bindparam("key")
_MAKE_DUE = update(leases).where(_OWN).values(state="due")
_EXPIRE = _MAKE_DUE.where(leases.c.state == "leased", leases.c.expires_at < bindparam("moment"))
_EXPIRED = _EXPIRE.returning(*sync.LEASE_COLUMNS)
_RECALL = _MAKE_DUE.where(leases.c.state == "sent", leases.c.sent_at < bindparam("moment"))
_DUE = select(*sync.LEASE_COLUMNS).where(_OWN, leases.c.state == "due")
_LOAD_FAILURES = select(load_failures).where(load_failures.c.experiment_key == bindparam("key"))
_LAST_CLAIMED = (
    select(func.max(leases.c.sent_at))
    .join_from(leases, schema.workers, leases.c.worker_id == schema.workers.c.id)
    .where(leases.c.state == "leased", schema.workers.c.standing)
)
_COUNTS = (
    select(leases.c.experiment_key, leases.c.state, func.count())
    .where(leases.c.experiment_key.in_(bindparam("keys", expanding=True)))
    .group_by(leases.c.experiment_key, leases.c.state)
)
_INSERT = insert(leases)


def take_due(database: Database, workspace_id: str, experiment_id: str, driver_id: str) -> Dispatch:
    """Dispatch in one transaction, and then do what PostgreSQL's autovacuum would do too late."""
    clock = workers.tick(database)
    with database.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace_id, lock=True)
        due = dispatch(conn, experiment, driver_id, clock)
    if database.file is None and (sent := len(due["trials"])):
        with suppress(DBAPIError):  # A failure costs only speed.
            if experiment.next_number == 0 and experiment.total >= _ANALYZE_FROM_TRIALS:
                # A planner that has not seen the new cases expects one, and would scan them all for each claim.
                database.maintain("ANALYZE (SKIP_LOCKED) cases (experiment_key, position, case_id)")
            if experiment.next_number % _VACUUM_EVERY_TRIALS + sent >= _VACUUM_EVERY_TRIALS:
                # Each trial leaves dead rows, which every later dispatch and heartbeat would step over.
                database.maintain("VACUUM (SKIP_LOCKED, TRUNCATE false) leases")
    return due


def dispatch(conn: Connection, experiment: ExperimentRow, driver_id: str, clock: Clock) -> Dispatch:
    """Recover what was lost, and mark as sent what is due. The experiment is locked."""
    serving = workers.serving(conn, experiment, clock.now)
    trials: list[SentTrial] = []
    shards: list[tuple[int, int]] = []
    running = spare = 0
    if experiment.status == "running":
        if experiment.driver_id != driver_id:
            raise Conflict(f"Another process has taken over {experiment.id}.", "taken_over")
        _recover(conn, experiment, serving, clock)
        experiment = experiments.get(conn, experiment.id)
    # On a full disk the running trials cannot store their results, so nobody should wait for them.
    if experiment.status == "running" and experiment.sealed and experiment.pause_kind != "disk_full":
        trials, running, spare = _send(conn, experiment, serving, clock.now)
        if experiment.paused is None:
            shards = policy.finalizer_shards(
                experiment.total, experiment.done, len(serving), experiment.finalizer_expires_at, clock.now
            )
    if shards and (baseline := lifecycle.awaited_baseline(conn, experiment)):
        shards = []
        if baseline.paused is not None:
            reason = f"Its baseline is being rescored as {baseline.id}, which is paused: {baseline.paused}"
            lifecycle.pause(conn, experiment, reason, "baseline")
    if shards:
        experiments.change(conn, experiment, finalizer_expires_at=clock.now + clock.lease_s)
    return {
        "trials": trials,
        "shards": shards,
        "experiment": experiments.view(experiment),
        "running": running,
        "spare": spare,
        "workers": len(serving),
    }


def _recover(conn: Connection, experiment: ExperimentRow, serving: Sequence[Worker], clock: Clock) -> None:
    """Make due again what a worker or the broker has lost, and stop an experiment that cannot go on."""
    key, on_fleet = {"key": experiment.key}, experiment.driver == "fleet"
    # Only SQLite's disk can be seen from here.
    if conn.dialect.name == "sqlite" and experiment.paused is None and experiment.done < experiment.total:
        folder = str(Path(conn.engine.url.database or "").absolute().parent)
        if pause := policy.disk_pause(folder, shutil.disk_usage(folder).free):
            lifecycle.pause(conn, experiment, *pause)
    if clock.settled:
        expired = map(Lease._make, conn.execute(_EXPIRED, key | {"moment": clock.now}).all())
        lost = [_lost(conn, experiment, lease, clock.now) for lease in expired if policy.is_lost(lease)]
        sync.store_results(conn, experiment, lost)
    if experiment.paused is None and (clock.settled or not on_fleet):
        failures = conn.execute(_LOAD_FAILURES, key).all()
        errors = {row.worker_id: row.error for row in failures}
        stop = policy.if_unloadable(serving, errors, {row.worker_id for row in failures if row.no_room})
        if isinstance(stop, Pause):
            lifecycle.pause(conn, experiment, *stop)
        elif stop:
            lifecycle.fail(conn, experiment, stop)
    last_claimed = conn.scalar(_LAST_CLAIMED) if on_fleet else None
    if (moment := policy.undelivered_before(serving, last_claimed or 0, clock.lease_s)) > 0:
        conn.execute(_RECALL, key | {"moment": moment})


def _send(
    conn: Connection, experiment: ExperimentRow, serving: Sequence[Worker], moment: float
) -> tuple[list[SentTrial], int, int]:
    """Return the trials to send, how many are running, and how many more are out than there are slots."""
    fleet = experiments.on_the_fleet(conn) if experiment.driver == "fleet" else {}
    rivals = fleet.keys() - {experiment.key}
    own: Counter[str] = Counter()
    rivals_out = 0
    for key, state, count in conn.execute(_COUNTS, {"keys": [experiment.key, *rivals]}):
        if key == experiment.key:
            own[state] = count
        elif state != "due":
            rivals_out += count
    if experiment.paused is not None or not serving:
        return [], own["leased"], 0
    slots, out = sum(worker.slots for worker in serving), own["sent"] + own["leased"]
    room = policy.room(
        slots=slots, concurrency=experiment.concurrency, own=out, rivals=len(rivals), rivals_out=rivals_out
    )
    sent, again = {"state": "sent", "sent_at": moment}, []
    if own["due"]:
        due = list(map(Lease._make, conn.execute(_DUE, {"key": experiment.key})))
        again = policy.to_send_again(due, room, experiment.concurrency)
        chosen = update(leases).where(_OWN, leases.c.number.in_([lease.number for lease in again]))
        conn.execute(chosen.values(sent), {"key": experiment.key})
    if new := _take_new(conn, experiment, room.trials - len(again)):
        conn.execute(_INSERT, [lease._asdict() | sent | {"experiment_key": experiment.key} for lease in new])
        experiments.change(conn, experiment, next_number=new[-1].number + 1)
    trials = policy.as_sent(again + new, room)
    return trials, own["leased"], max(0, out + len(trials) - slots)


def _take_new(conn: Connection, experiment: ExperimentRow, count: int) -> list[Lease]:
    """Return the next trials that were never sent. A retry or a rescore takes them from its backlog."""
    plan, start = experiment.required_plan, experiment.next_number
    per_case, numbers = plan["trials"], range(start, min(start + count, experiment.total))
    if not numbers:
        return []
    if "source" not in plan:
        ids = cases.ids(conn, experiment.key, start // per_case, numbers[-1] // per_case)
        return [Lease(number, ids[number // per_case], number % per_case) for number in numbers]
    # Starting from `next_number` spares PostgreSQL the index entries of rows that are deleted.
    waiting = (backlog.c.experiment_key == experiment.key, backlog.c.number >= start)
    query = select(backlog.c.number, backlog.c.case_id).where(*waiting).order_by(backlog.c.number)
    if taken := [Lease(n, case_id, n % per_case) for n, case_id in conn.execute(query.limit(count))]:
        conn.execute(delete(backlog).where(*waiting, backlog.c.number <= taken[-1].number))
    return taken


def _lost(conn: Connection, experiment: ExperimentRow, lease: Lease, moment: float) -> NewResult:
    """Make the result and the trace of a trial whose last attempt has died with its worker."""
    measurements: Measurements = {
        "outcome": "lost",
        "scores": {},
        "scorer_errors": {},
        "duration_s": 0,
        "usage": no_usage(),
        "error": f"Its worker stopped answering on each of {lease.attempt} attempts.",
    }
    plan = experiment.required_plan
    case = json.loads(cases.bodies(conn, experiment.key, [lease.case_id])[lease.case_id])
    times_ns = int((lease.claimed_at or moment) * 1e9), int(moment * 1e9)
    root = attrs.root(new_span_id(), *times_ns, lease.trial, lease.attempt, case["input"], measurements)
    root["attributes"] |= attrs.stamps(experiment.id, lease.case_id, experiment.config, plan)
    evidence: Evidence = {
        "output": None,
        "tool_calls": [],
        "traceback": None,
        "score_details": {},
        "truncated": [],
        "printed": "",
        "dropped_spans": 0,
    }
    return NewResult(sync.result_of(lease, measurements, to_json(evidence), moment), codec.encode([root]), {})
