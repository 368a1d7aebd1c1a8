"""Deciding, atomically, what is due. Starting, resuming and recovering are all this one step."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, insert, select, update

from evalfleet_core.model.experiments import Dispatch
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store.db.database import lease_s
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import derived, disk, recovery, window, workers
from evalfleet_registry.store.scheduling.uptime import Clock
from evalfleet_registry.store.schema import leases

_MAX_TRIALS_PER_DISPATCH = 2000

_OWN = leases.c.experiment_key == bindparam("key")
_COUNTS = (
    select(leases.c.experiment_key, leases.c.state, func.count())
    .where(leases.c.experiment_key.in_(bindparam("keys", expanding=True)))
    .group_by(leases.c.experiment_key, leases.c.state)
)
_INSERT = insert(leases)

Sent = list[tuple[str, int, bool]]


def dispatch(conn: Connection, experiment: ExperimentRow, driver_id: str, clock: Clock) -> Dispatch:
    """The experiment is locked."""
    serving = workers.serving(conn, experiment, clock.now)
    trials: Sent = []
    shards: list[tuple[int, int]] = []
    running = spare = 0
    if experiment.status == "running":
        if experiment.driver_id != driver_id:
            raise Conflict(f"Another process has taken over {experiment.id}.", "taken_over")
        disk.pause_if_nearly_full(conn, experiment)
        if clock.settled:
            recovery.expire_leases(conn, experiment, clock.now)
        if clock.settled or experiment.driver != "fleet":
            recovery.stop_if_unloadable(conn, experiment, serving)
        recovery.recall_undelivered(conn, experiment, serving)
        experiment = experiments.get(conn, experiment.id)
    if experiment.status == "running" and experiment.sealed:
        trials, running, spare = _send(conn, experiment, serving, clock.now)
        shards = _launch_finalizer(conn, experiment, serving, clock.now)
    return {
        "trials": trials,
        "shards": shards,
        "experiment": experiments.view(experiment),
        "running": running,
        "spare": spare,
        "workers": len(serving),
    }


def _send(
    conn: Connection, experiment: ExperimentRow, serving: Sequence[Row[Any]], moment: float
) -> tuple[Sent, int, int]:
    """The trials to send, how many are running, and how many are spare."""
    rivals = {row.key for row in experiments.on_the_fleet(conn)} if experiment.driver == "fleet" else set()
    rivals.discard(experiment.key)
    own: Counter[str] = Counter()
    rivals_out = 0
    for key, state, count in conn.execute(_COUNTS, {"keys": [experiment.key, *rivals]}):
        if key == experiment.key:
            own[state] = count
        elif state != "due":
            rivals_out += count
    slots, out = sum(worker.slots for worker in serving), own["sent"] + own["leased"]
    room = window.room(
        slots=slots,
        concurrency=experiment.concurrency,
        own=out,
        rivals=len(rivals),
        rivals_out=rivals_out,
    )
    if experiment.paused == disk.FULL:
        return [], 0, 0  # Their results cannot be stored, so nobody should wait for them.
    if experiment.paused is not None or not serving:
        return [], own["leased"], 0
    wanted = min(room.trials, _MAX_TRIALS_PER_DISPATCH)
    trials = _send_again(conn, experiment, wanted, moment) if own["due"] else []
    trials += _send_new(conn, experiment, wanted - len(trials), moment)
    sent = [
        (case_id, trial, tried or index < room.urgent) for index, (case_id, trial, tried) in enumerate(trials)
    ]
    return sent, own["leased"], max(0, out + len(sent) - slots)


def _send_again(conn: Connection, experiment: ExperimentRow, count: int, moment: float) -> Sent:
    """Those whose worker died go first, and even when the window has shrunk by that worker's slots."""
    due = (
        select(leases).where(_OWN, leases.c.state == "due").order_by(leases.c.attempt.desc(), leases.c.number)
    )
    rows = conn.execute(due.limit(_MAX_TRIALS_PER_DISPATCH), {"key": experiment.key}).all()
    rows = [
        row for index, row in enumerate(rows) if index < count or (row.attempt and not experiment.concurrency)
    ]
    chosen = update(leases).where(_OWN, leases.c.number.in_([row.number for row in rows]))
    conn.execute(chosen.values(state="sent", sent_at=moment), {"key": experiment.key})
    return [(row.case_id, row.trial, row.attempt > 0) for row in rows]


def _send_new(conn: Connection, experiment: ExperimentRow, count: int, moment: float) -> Sent:
    case_ids = (derived.take_backlog if "source" in experiment.plan else _next_in_order)(
        conn, experiment, count
    )
    if not case_ids:
        return []
    per_case = experiment.plan["trials"]
    common = {"experiment_key": experiment.key, "state": "sent", "sent_at": moment, "attempt": 0}
    rows = [
        {"number": n, "case_id": case_id, "trial": n % per_case, **common} for n, case_id in case_ids.items()
    ]
    conn.execute(_INSERT, rows)
    experiments.change(conn, experiment, next_number=max(case_ids) + 1)
    return [(row["case_id"], row["trial"], False) for row in rows]


def _next_in_order(conn: Connection, experiment: ExperimentRow, count: int) -> dict[int, str]:
    numbers = range(experiment.next_number, min(experiment.next_number + count, experiment.total))
    if not numbers:
        return {}
    per_case = experiment.plan["trials"]
    ids = cases.ids(conn, experiment.key, numbers[0] // per_case, numbers[-1] // per_case)
    return {number: ids[number // per_case] for number in numbers}


def _launch_finalizer(
    conn: Connection, experiment: ExperimentRow, serving: Sequence[Row[Any]], moment: float
) -> list[tuple[int, int]]:
    """The launch is a lease that workers renew while they finalize, so a lost chord is launched again."""
    finished = experiment.done == experiment.total and experiment.paused is None
    if not (finished and serving and experiment.finalizer_expires_at < moment):
        return []
    experiments.change(conn, experiment, finalizer_expires_at=moment + lease_s(conn))
    return window.shards(experiment.total, len(serving))
