"""What the fleet is doing now. Its cost grows with the fleet's slots, and not with the stored results."""

from collections import Counter
from collections.abc import Mapping

from sqlalchemy import Connection, func, select

from evalfleet_core.model.status import ExperimentStatus, FleetStatus, RunningTrial, WorkerStatus
from evalfleet_core.model.working import ORCHESTRATOR_PREFIX
from evalfleet_core.wording import halts
from evalfleet_registry.store.db.database import lease_s, now
from evalfleet_registry.store.experiments import tally
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.health import exclusions
from evalfleet_registry.store.scheduling import stalls
from evalfleet_registry.store.scheduling.policy import Worker
from evalfleet_registry.store.schema import experiments, leases, results, workers

_SLOWEST_SHOWN = 5
_PACE_WINDOW_S = 300
_PACE_RESULTS = 1000
_MAX_SCATTERED = 10_000
"""A shuffled run's recent results are asked for by number, and a query takes only so many."""


def read(conn: Connection, workspace_id: str | None = None) -> FleetStatus:
    """Return the whole fleet's status. `workspace_id` narrows only `experiments` and `slowest`."""
    moment = now(conn)
    recent = select(workers).where(workers.c.seen_at > moment - lease_s(conn))
    heard = conn.execute(recent.order_by(workers.c.id)).all()
    running: Counter[int] = Counter()
    queued: Counter[int] = Counter()
    busy: Counter[str] = Counter()
    groups = (leases.c.experiment_key, leases.c.state, leases.c.worker_id)
    live_lease = (leases.c.state == "leased") & (leases.c.expires_at > moment)
    out = select(*groups, func.count()).where(live_lease | (leases.c.state == "sent")).group_by(*groups)
    for key, state, worker_id, count in conn.execute(out):
        if state == "sent":
            queued[key] += count
        else:
            running[key] += count
            busy[worker_id] += count
    live: list[WorkerStatus] = [
        {
            "worker_id": row.id,
            "version": row.version,
            "standing": row.standing,
            "slots": row.slots,
            "slots_in_use": busy[row.id],
            "silent_s": max(0, moment - row.seen_at),
        }
        for row in heard
        if row.slots or busy[row.id]  # A worker that is draining offers no slots.
    ]
    unended = select(experiments).where(experiments.c.status == "running", experiments.c.sealed)
    rows = map(ExperimentRow.of, conn.execute(unended.order_by(experiments.c.key)).all())
    by_id = {row.id: Worker._make(row._mapping[name] for name in Worker._fields) for row in heard}
    found = [_experiment(conn, row, live, by_id, running[row.key], queued[row.key], moment) for row in rows]
    return {
        "lease_s": lease_s(conn),
        "orchestrators": sum(row.id.startswith(ORCHESTRATOR_PREFIX) for row in heard),
        "workers": live,
        "slots": sum(max(worker["slots"], worker["slots_in_use"]) for worker in live),
        "slots_in_use": sum(worker["slots_in_use"] for worker in live),
        "queued": queued.total(),
        "waiting": sum(one["waiting"] for one in found if one["driver"] == "fleet" and one["paused"] is None),
        "trials_per_s": sum(one["trials_per_s"] for one in found),
        "experiments": [one for one in found if workspace_id in (None, one["workspace_id"])],
        "slowest": _slowest(conn, workspace_id, moment),
    }


def _experiment(
    conn: Connection,
    row: ExperimentRow,
    live: list[WorkerStatus],
    by_id: Mapping[str, Worker],
    running: int,
    queued: int,
    moment: float,
) -> ExperimentStatus:
    serving = [
        by_id[worker["worker_id"]]
        for worker in live
        if (worker["standing"] if row.driver == "fleet" else worker["worker_id"] == row.driver_id)
    ]
    stall = stalls.find(row, serving, moment, lease_s(conn))
    is_going = row.paused is None and not halts(stall)
    advancing = running or (serving and is_going)
    pace = _trials_per_s(conn, row, running, moment) if advancing else 0.0
    return {
        "experiment_id": row.id,
        "workspace_id": row.workspace_id,
        "name": row.title,
        "driver": row.driver,
        "paused": row.paused,
        "stall": stall,
        "progress": {"done": row.done, "total": row.total},
        "outcomes": row.tally["outcomes"],
        "errors": tally.errors(row.tally),
        "workers": len(serving),
        "excluded_workers": [one for each in serving if (one := exclusions.of_worker(row.health, each.id))],
        "running": running,
        "queued": queued,
        "waiting": max(0, row.total - row.done - running),
        "trials_per_s": pace,
        "time_left_s": (row.total - row.done) / pace if pace and is_going else None,
    }


def _trials_per_s(conn: Connection, row: ExperimentRow, running: int, moment: float) -> float:
    """Measure the recent pace. Trials start in order, so the end of the primary key holds the recent results.

    The sample is many times the trials in flight, because those of them that finished late fall outside it.
    """
    size = _PACE_RESULTS + 20 * running
    last = select(results.c.created_at).where(results.c.experiment_key == row.key)
    if order := row.order:
        size = min(size, _MAX_SCATTERED)
        sent = range(max(0, row.next_number - 2 * size), row.next_number)
        last = last.where(results.c.number.in_(order.numbers(sent))).order_by(results.c.created_at.desc())
    times: list[float] = list(conn.scalars(last.order_by(results.c.number.desc()).limit(size)))
    since: float = max(moment - _PACE_WINDOW_S, min(times) if len(times) == size else row.created_at)
    return sum(since <= time <= moment for time in times) / max(moment - since, 1)


def _slowest(conn: Connection, workspace_id: str | None, moment: float) -> list[RunningTrial]:
    query = (
        select(leases, experiments.c.id)
        .join_from(leases, experiments, leases.c.experiment_key == experiments.c.key)
        .where(leases.c.state == "leased", leases.c.expires_at > moment)
        .order_by(leases.c.claimed_at, leases.c.number)
        .limit(_SLOWEST_SHOWN)
    )
    if workspace_id is not None:
        query = query.where(experiments.c.workspace_id == workspace_id)
    return [
        {
            "experiment_id": row.id,
            "case_id": row.case_id,
            "trial": row.trial,
            "attempt": row.attempt,
            "worker_id": row.worker_id,
            "running_s": max(0, moment - row.claimed_at),
        }
        for row in conn.execute(query)
    ]
