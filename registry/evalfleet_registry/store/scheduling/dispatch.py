"""Dispatch finds, atomically, the trials that are due. Starting, resuming and recovering are all this one step."""

import json
import math
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update
from sqlalchemy.exc import DBAPIError

from evalfleet_core.base.ids import new_span_id
from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import Dispatch, SentTrial
from evalfleet_core.model.results import Evidence, Measurements
from evalfleet_core.model.working import BEATS_PER_LEASE
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.model_calls import no_usage
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database, later
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.results import NewResult
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.fresh import rows as fresh
from evalfleet_registry.store.fresh import waiting
from evalfleet_registry.store.health import sickness
from evalfleet_registry.store.health.review import review
from evalfleet_registry.store.scheduling import clock as clocks
from evalfleet_registry.store.scheduling import (
    lifecycle,
    policy,
    probing,
    progress,
    stalls,
    stopping,
    sync,
    workers,
)
from evalfleet_registry.store.scheduling.policy import Clock, Lease, Room, Worker
from evalfleet_registry.store.schema import backlog, leases
from evalfleet_registry.store.suites import rows as suites
from evalfleet_registry.store.traces import codec

_ANALYZE_FROM_TRIALS = 1000
_VACUUM_EVERY_TRIALS = 4000

_OUT = "sent", "leased"

_OWN = leases.c.experiment_key == bindparam("key")
_MAKE_DUE = update(leases).where(_OWN).values(state="due")
_CHOSEN = leases.c.number.in_(bindparam("numbers", expanding=True))
_RECALL = _MAKE_DUE.where(leases.c.state == "sent", leases.c.sent_at < bindparam("moment"))
_LEASES = select(*sync.LEASE_COLUMNS).where(_OWN)
_EXPIRED = _LEASES.where(leases.c.state == "leased", leases.c.expires_at < bindparam("moment"))
_DUE = _LEASES.where(leases.c.state == "due")
_LAST_CLAIMED = (
    select(func.max(leases.c.sent_at))
    .join_from(leases, schema.workers, leases.c.worker_id == schema.workers.c.id)
    .where(leases.c.state == "leased", schema.workers.c.standing)
)
_COUNTS = select(
    leases.c.experiment_key,
    leases.c.state,
    func.count(),
    func.min(leases.c.sent_at),
    func.min(leases.c.expires_at),
).group_by(leases.c.experiment_key, leases.c.state)
_CASE_IDS = select(schema.cases.c.position, schema.cases.c.case_id).where(
    schema.cases.c.experiment_key == bindparam("key"),
    schema.cases.c.position.between(bindparam("first"), bindparam("last")),
)
_SCATTERED_IDS = select(schema.cases.c.position, schema.cases.c.case_id).where(
    schema.cases.c.experiment_key == bindparam("key"),
    schema.cases.c.position.in_(bindparam("positions", expanding=True)),
)
_INSERT = insert(leases)


class _Window(NamedTuple):
    """The trials that are out."""

    own: Counter[str]
    """The experiment's, by state."""
    others: Counter[int]
    """Those that are sent or running, by the key of any other experiment."""
    first_sent_at: float
    first_expires_at: float
    due: list[Lease]

    @property
    def out(self) -> int:
        return self.own["sent"] + self.own["leased"]


class _Survey(NamedTuple):
    """What a dispatch decides on, beside the experiment's row."""

    clock: Clock
    serving: list[Worker]
    rivals: dict[int, str]
    """By key, the fleet's other experiments: each one's id, or its suite's, since a suite counts as one."""
    siblings: set[int]
    """The keys of the other experiments of its suite, with which it shares one window."""
    most_out: int | None
    last_claimed_sent_at: float
    upcoming: list[Lease]
    """The next trials that were never sent: at least as many as there is likely to be room for."""


def take_due(
    database: Database,
    workspace_id: str,
    experiment_id: str,
    driver_id: str,
    broker_error: str | None = None,
    most_out: int | None = None,
) -> Dispatch:
    """Dispatch in one transaction, and then do what PostgreSQL's autovacuum would do too late.

    `most_out` keeps the experiment to that many trials sent or running.
    """
    with database.schedule() as conn:
        experiment, window, survey = _lock(conn, workspace_id, experiment_id, driver_id, most_out)
        due = _dispatch(conn, experiment, window, survey, driver_id, broker_error)
    is_going = experiment.status == "running" and due["experiment"]["paused"] is None
    if is_going and experiment.awaits_look and stopping.look(database, experiment):
        return take_due(database, workspace_id, experiment_id, driver_id, broker_error, most_out)
    if database.file is None and (sent := len(due["trials"])):
        with suppress(DBAPIError):  # A failure costs only speed.
            if experiment.next_number == 0 and experiment.total >= _ANALYZE_FROM_TRIALS:
                # A planner that has not seen the new cases expects one, and would scan them all for each claim.
                database.maintain("ANALYZE (SKIP_LOCKED) cases (experiment_key, position, case_id)")
            if experiment.next_number % _VACUUM_EVERY_TRIALS + sent >= _VACUUM_EVERY_TRIALS:
                # Each trial leaves dead rows, which every later dispatch and heartbeat would step over.
                database.maintain("VACUUM (SKIP_LOCKED, TRUNCATE false) leases")
    return due


def _lock(
    conn: Connection, workspace_id: str, experiment_id: str, driver_id: str, most_out: int | None
) -> tuple[ExperimentRow, _Window, _Survey]:
    """Read in two round trips. Only the second takes the lock, so it is held for one, until the commit."""
    unlocked, counts = experiments.get_later(conn, experiment_id, workspace_id), later(conn, _COUNTS)
    read_offering, fleet = workers.offering(conn, driver_id), experiments.on_the_fleet(conn)
    last_claimed = later(conn, _LAST_CLAIMED)
    before, offering = unlocked(), read_offering()
    slots, on_fleet = sum(worker.slots for worker in offering), before.driver == "fleet"
    out = sum(count for key, state, count, *_ in counts() if key == before.key and state in _OUT)
    most = policy.room(slots=slots, concurrency=before.concurrency, own=out - slots, rivals=0, rivals_out=0)

    siblings = suites.lock_window(conn, before)
    upcoming = _upcoming(conn, before, most.trials)
    locked, window = experiments.get_later(conn, experiment_id, lock=True), _window(conn, before.key)
    tick = clocks.tick(conn)
    experiment, clock = locked(), tick()
    survey = _Survey(
        clock,
        workers.live(conn, offering, clock.now),
        {key: id_ for key, (_, id_) in fleet().items() if on_fleet and id_ != (before.suite_id or before.id)},
        siblings,
        most_out,
        (on_fleet and last_claimed()[0][0]) or 0,
        upcoming()
        if experiment.next_number == before.next_number
        else [],  # Or another driver has sent them.
    )
    return experiment, window(), survey


def _window(conn: Connection, experiment_key: int) -> Callable[[], _Window]:
    counts, due = later(conn, _COUNTS), later(conn, _DUE, {"key": experiment_key})

    def window() -> _Window:
        own: Counter[str] = Counter()
        others: Counter[int] = Counter()
        first_sent_at = first_expires_at = math.inf
        for key, state, count, sent_at, expires_at in counts():
            if key != experiment_key:
                others[key] += count * (state in _OUT)
                continue
            own[state] = count
            first_sent_at = sent_at if state == "sent" else first_sent_at
            first_expires_at = expires_at if state == "leased" else first_expires_at
        return _Window(own, others, first_sent_at, first_expires_at, list(map(Lease._make, due())))

    return window


def _upcoming(conn: Connection, experiment: ExperimentRow, count: int) -> Callable[[], list[Lease]]:
    """Read `later` the next trials that were never sent. A retry or a rescore has them in its backlog."""
    plan, start = experiment.plan, experiment.next_number
    places = range(start, min(start + count, experiment.done + experiment.trials_left))
    if not (places and plan and experiment.sealed and experiment.status == "running"):
        return list
    per_case = plan["trials"]
    if "source" in plan:
        # Starting from `next_number` spares PostgreSQL the index entries of rows that are deleted.
        waiting = (backlog.c.experiment_key == experiment.key, backlog.c.number >= start)
        query = select(backlog.c.number, backlog.c.case_id).where(*waiting).order_by(backlog.c.number)
        rows = later(conn, query.limit(count))
        return lambda: [Lease(number, case_id, number % per_case) for number, case_id in rows()]
    numbers: Sequence[int] = places
    if order := experiment.order:
        numbers = order.numbers(places)
        positions = [number // per_case for number in numbers]
        found = later(conn, _SCATTERED_IDS, {"key": experiment.key, "positions": positions})
    else:
        bounds = {"key": experiment.key, "first": start // per_case, "last": numbers[-1] // per_case}
        found = later(conn, _CASE_IDS, bounds)

    def upcoming() -> list[Lease]:
        ids = {row[0]: row[1] for row in found()}
        return [Lease(number, ids[number // per_case], number % per_case) for number in numbers]

    return upcoming


def _dispatch(
    conn: Connection,
    experiment: ExperimentRow,
    window: _Window,
    survey: _Survey,
    driver_id: str,
    broker_error: str | None,
) -> Dispatch:
    """Recover what was lost, and mark as sent what is due. The experiment is locked."""
    clock, serving = survey.clock, survey.serving
    trials: list[SentTrial] = []
    shards: list[tuple[int, int]] = []
    running = spare = 0
    if experiment.status == "running":
        if experiment.driver_id != driver_id:
            raise Conflict(f"Another process has taken over {experiment.id}.", "taken_over")
        if _recover(conn, experiment, window, survey):
            changed, read_window = experiments.get_later(conn, experiment.id), _window(conn, experiment.key)
            experiment, window = changed(), read_window()
        stale = abs(clock.now - experiment.driven_at) > clock.lease_s / BEATS_PER_LEASE
        if stale or broker_error != experiment.broker_error:
            experiments.change(conn, experiment, driven_at=clock.now, broker_error=broker_error)
            experiment = experiment._replace(driven_at=clock.now, broker_error=broker_error)
    # On a full disk the running trials cannot store their results, so nobody should wait for them.
    if experiment.status == "running" and experiment.sealed and experiment.pause_kind != "disk_full":
        running = window.own["leased"]
        if experiment.paused is None and serving:
            slots = sum(worker.slots for worker in serving)
            out = window.out + sum(window.others[key] for key in survey.siblings)
            room = policy.room(
                slots=slots,
                concurrency=experiment.concurrency,
                own=out,
                rivals=len(set(survey.rivals.values())),
                rivals_out=sum(window.others[key] for key in survey.rivals),
            )
            if survey.siblings and experiment.driver == "fleet":
                room = _within(room, experiment.concurrency, out)  # A claim counts only its own experiment's.
            room = _within(room, survey.most_out, window.out)
            trials = _send(conn, experiment, window.due, survey.upcoming, room, clock.now)
            spare = max(0, out + len(trials) - slots)
            finished = (
                experiment.done if experiment.trials_left or experiment.awaits_look else experiment.total
            )
            shards = policy.finalizer_shards(
                experiment.total, finished, len(serving), experiment.finalizer_expires_at, clock.now
            )
        elif serving and (probe := probing.next_probe(conn, experiment, window.out, window.due, clock.now)):
            trials = _send(conn, experiment, [probe], [], Room(1, 1), clock.now)
    awaited: list[str] = []
    if experiment.status == "running" and (batches := fresh.of(conn, experiment)):
        awaited = waiting.goes_on(conn, experiment, batches)
        experiment = experiments.get(conn, experiment.id)
        # Its traces were read back before they began, so the finalizer has only to end it.
        shards = [(0, 0)] if shards and not awaited else []
    if shards and (pause := policy.finalizer_pause(experiment.finalizer_tries, experiment.finalizer_error)):
        shards = []
        lifecycle.pause(conn, experiment, *pause)
    looks_now = experiment.awaits_look and experiment.status == "running" and experiment.paused is None
    if (shards or looks_now) and (baseline := lifecycle.awaited_baseline(conn, experiment)):
        shards = []
        if baseline.paused is not None:
            reason = f"Its baseline is being rescored as {baseline.id}, which is paused: {baseline.paused}"
            lifecycle.pause(conn, experiment, reason, "baseline")
    if shards:
        experiments.change(conn, experiment, finalizer_expires_at=clock.now + clock.lease_s)
    due: Dispatch = {
        "trials": trials,
        "shards": shards,
        "experiment": experiments.view(experiment),
        "running": running,
        "spare": spare,
        "workers": len(serving),
        "stall": stalls.find(experiment, serving, clock.now, clock.lease_s),
    }
    if awaited:
        due["waiting_for"] = awaited
    return due


def _within(room: Room, limit: int | None, out: int) -> Room:
    """Return the room that is left if at most `limit` trials may be out."""
    return room if limit is None else room._replace(trials=max(0, min(room.trials, limit - out)))


def _recover(conn: Connection, experiment: ExperimentRow, window: _Window, survey: _Survey) -> bool:
    """Make due again what a worker or the broker has lost, and stop an experiment that cannot go on.

    Say whether anything changed, and so must be read again.
    """
    key, clock, changed = {"key": experiment.key}, survey.clock, False
    # Only SQLite's disk can be seen from here.
    if conn.dialect.name == "sqlite" and experiment.paused is None and experiment.trials_left:
        folder = str(Path(conn.engine.url.database or "").absolute().parent)
        if pause := policy.disk_pause(folder, shutil.disk_usage(folder).free):
            lifecycle.pause(conn, experiment, *pause)
            changed = True
    if clock.settled and window.first_expires_at < clock.now:
        expired = list(map(Lease._make, later(conn, _EXPIRED, key | {"moment": clock.now})()))
        conn.execute(_MAKE_DUE.where(_CHOSEN), key | {"numbers": [lease.number for lease in expired]})
        lost = [_lost(conn, experiment, lease, clock.now) for lease in expired if policy.is_lost(lease)]
        progress.settle(conn, experiment, [(lease, None) for lease in expired if policy.is_lost(lease)])
        sickness.forget(experiment.health, [one.row.number for one in lost])
        sync.store_results(conn, experiment, lost)
        changed = True
    changed = changed or review(conn, experiment, survey.serving, clock)  # Only on a row that is still true.
    changed = changed or probing.lift_if_back(conn, experiment, window.own["leased"], clock.now)
    moment = policy.undelivered_before(survey.serving, survey.last_claimed_sent_at, clock.lease_s)
    if window.first_sent_at < moment:
        conn.execute(_RECALL, key | {"moment": moment})
        changed = True
    return changed


def _send(
    conn: Connection,
    experiment: ExperimentRow,
    due: Sequence[Lease],
    upcoming: Sequence[Lease],
    room: Room,
    moment: float,
) -> list[SentTrial]:
    """Mark as sent the trials that there is room for: first those that are due again, and then new ones."""
    sent = {"state": "sent", "sent_at": moment}
    if again := policy.to_send_again(due, room, experiment.concurrency):
        chosen = {"key": experiment.key, "numbers": [lease.number for lease in again]}
        conn.execute(update(leases).where(_OWN, _CHOSEN).values(sent), chosen)
    if new := upcoming[: max(0, room.trials - len(again))]:
        conn.execute(_INSERT, [lease._asdict() | sent | {"experiment_key": experiment.key} for lease in new])
        following = experiment.next_number + len(new) if experiment.looks else new[-1].number + 1
        experiments.change(conn, experiment, next_number=following)
        if "source" in experiment.required_plan:
            taken = backlog.c.number.between(new[0].number, new[-1].number)
            conn.execute(delete(backlog).where(backlog.c.experiment_key == experiment.key, taken))
    return policy.as_sent([*again, *new], room)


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
