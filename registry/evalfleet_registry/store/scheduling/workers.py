"""What workers share across experiments: heartbeats and rate limits."""

from collections.abc import Callable, Iterable

from sqlalchemy import Connection, bindparam, delete, select, tuple_, update

from evalfleet_core.base.version import __version__
from evalfleet_core.model.working import FLEET_DRIVER_ID, WIRE_VERSION, Heartbeat, Renewal
from evalfleet_core.quotas.permits import RateLimit, schedule
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store.db.database import later, lease_s, now, upsert
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import clock
from evalfleet_registry.store.scheduling.policy import Worker
from evalfleet_registry.store.schema import experiments, leases, rate_limits, workers

_FORGET_AFTER_S = 3600

_OFFERING = select(*workers.c[Worker._fields]).where(workers.c.slots > 0)
_STANDING = _OFFERING.where(workers.c.standing)
_OWN = _OFFERING.where(workers.c.id == bindparam("id"))
_KNOWN = select(workers.c.id).where(workers.c.id == bindparam("id"))
_HELD = leases.c.trace_id.in_(bindparam("trace_ids", expanding=True)), leases.c.state == "leased"
_KEPT = select(leases.c.trace_id).where(*_HELD)
_LEASE_KEY = leases.c.experiment_key, leases.c.number
_UNLOCKED = select(*_LEASE_KEY).where(*_HELD).with_for_update(skip_locked=True)
_RENEW = update(leases).where(tuple_(*_LEASE_KEY).in_(_UNLOCKED))


def offering(conn: Connection, driver_id: str | None) -> Callable[[], list[Worker]]:
    """Read `later` the workers that offered slots to this driver's experiments when they were last heard."""
    rows = later(conn, _STANDING if driver_id == FLEET_DRIVER_ID else _OWN, {"id": driver_id})
    return lambda: list(map(Worker._make, rows()))


def live(conn: Connection, offered: Iterable[Worker], moment: float) -> list[Worker]:
    return [worker for worker in offered if worker.seen_at > moment - lease_s(conn)]


def serving(conn: Connection, experiment: ExperimentRow, moment: float) -> list[Worker]:
    """Return the live workers that may run this experiment's trials."""
    return live(conn, offering(conn, experiment.driver_id)(), moment)


def heartbeat(conn: Connection, beat: Heartbeat) -> Renewal:
    """Renew the worker's leases. It skips rows that are locked, so a long commit never delays it."""
    if beat["wire_version"] != WIRE_VERSION:
        raise Conflict(
            f"This worker runs evalfleet {beat['version']} (wire version {beat['wire_version']}), and the registry "
            f"{__version__} (wire version {WIRE_VERSION}). Install the registry's release on the worker.",
            "incompatible_worker",
        )
    named, known = {"trace_ids": beat["trace_ids"]}, later(conn, _KNOWN, {"id": beat["worker_id"]})
    held = later(conn, _KEPT, named) if beat["trace_ids"] else list
    moment, renewal_s = clock.tick(conn)().now, lease_s(conn)
    _record(conn, beat, moment, bool(known()))
    if beat["finalizing"]:
        free = select(experiments.c.key).where(experiments.c.id.in_(beat["finalizing"]))
        renew = update(experiments).where(experiments.c.key.in_(free.with_for_update(skip_locked=True)))
        conn.execute(renew.values(finalizer_expires_at=moment + renewal_s))
    if kept := {trace_id for (trace_id,) in held()}:
        conn.execute(_RENEW, named | {"expires_at": moment + renewal_s})
    return {"revoked": [one for one in beat["trace_ids"] if one not in kept], "lease_s": renewal_s}


def reserve_permits(
    conn: Connection, workspace_id: str, limit: RateLimit, count: int
) -> tuple[float, list[float]]:
    """Return the database's time, and on its clock the times of that many permits."""
    key = {"workspace_id": workspace_id, "name": limit.name}
    # The update changes nothing. It locks the row, and gives it back.
    lock = upsert(conn, rate_limits).values(**key, booked_until=0)
    lock = lock.on_conflict_do_update(index_elements=list(key), set_={"name": limit.name})
    booked_until = conn.execute(lock.returning(rate_limits.c.booked_until)).scalar_one()
    moment = now(conn)
    times, booked_until = schedule(limit, count, moment, booked_until)
    conn.execute(update(rate_limits).filter_by(**key).values(booked_until=booked_until))
    return moment, times


def _record(conn: Connection, beat: Heartbeat, moment: float, known: bool) -> None:
    values = {
        "slots": beat["slots"],
        "idle_slots": beat["idle_slots"],
        "seen_at": moment,
        "broker_error": beat.get("broker_error"),
    }
    if known:
        conn.execute(update(workers).where(workers.c.id == beat["worker_id"]).values(values))
        return
    conn.execute(delete(workers).where(workers.c.seen_at < moment - _FORGET_AFTER_S))
    new = {"id": beat["worker_id"], "version": beat["version"], "standing": beat["standing"], **values}
    conn.execute(upsert(conn, workers).values(new).on_conflict_do_nothing())
