"""What workers share across experiments: the leases' clock, heartbeats and rate limits."""

from sqlalchemy import Connection, bindparam, delete, select, tuple_, update

from evalfleet_core.base.version import __version__
from evalfleet_core.model.permits import RateLimit, schedule
from evalfleet_core.model.working import WIRE_VERSION, Heartbeat, Renewal
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store.db.database import Database, lease_s, now, upsert
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling.policy import Clock, Worker
from evalfleet_registry.store.schema import experiments, leases, rate_limits, uptime, workers

_FORGET_AFTER_S = 3600
_RECORDS_PER_LEASE = 20

_LIVE = select(*workers.c[Worker._fields]).where(workers.c.slots > 0, workers.c.seen_at > bindparam("since"))
_STANDING = _LIVE.where(workers.c.standing)
_OWN = _LIVE.where(workers.c.id == bindparam("id"))


def tick(database: Database) -> Clock:
    """Read the store's clock, and record that the store is reachable now."""
    with database.read() as conn:
        seen_at, since = conn.execute(select(uptime.c.seen_at, uptime.c.since)).first() or (0, 0)
        clock = Clock(seen_at, since, lease_s(conn)).at(now(conn))
    if clock.now - seen_at > clock.lease_s / _RECORDS_PER_LEASE:
        with database.write() as conn:
            values, newer = {"since": clock.up_since, "seen_at": clock.now}, uptime.c.seen_at < clock.now
            insert = upsert(conn, uptime).values(key=1, **values)
            conn.execute(insert.on_conflict_do_update(index_elements=["key"], set_=values, where=newer))
    return clock


def serving(conn: Connection, experiment: ExperimentRow, moment: float) -> list[Worker]:
    """Return the live workers that may run this experiment's trials."""
    query = _STANDING if experiment.driver == "fleet" else _OWN
    rows = conn.execute(query, {"since": moment - lease_s(conn), "id": experiment.driver_id})
    return list(map(Worker._make, rows))


def heartbeat(conn: Connection, beat: Heartbeat) -> Renewal:
    """Renew the worker's leases. It skips rows that are locked, so a long commit never delays it."""
    if beat["wire_version"] != WIRE_VERSION:
        raise Conflict(
            f"This worker runs evalfleet {beat['version']} (wire version {beat['wire_version']}), and the registry "
            f"{__version__} (wire version {WIRE_VERSION}). Install the registry's release on the worker.",
            "incompatible_worker",
        )
    moment, renewal_s = now(conn), lease_s(conn)
    _record(conn, beat, moment)
    if beat["finalizing"]:
        free = select(experiments.c.key).where(experiments.c.id.in_(beat["finalizing"]))
        renew = update(experiments).where(experiments.c.key.in_(free.with_for_update(skip_locked=True)))
        conn.execute(renew.values(finalizer_expires_at=moment + renewal_s))
    if not beat["trace_ids"]:
        return {"revoked": [], "lease_s": renewal_s}
    held = (leases.c.trace_id.in_(beat["trace_ids"]), leases.c.state == "leased")
    key = (leases.c.experiment_key, leases.c.number)
    unlocked = select(*key).where(*held).with_for_update(skip_locked=True)
    conn.execute(update(leases).where(tuple_(*key).in_(unlocked)).values(expires_at=moment + renewal_s))
    kept = set(conn.scalars(select(leases.c.trace_id).where(*held)))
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


def _record(conn: Connection, beat: Heartbeat, moment: float) -> None:
    values = {"slots": beat["slots"], "idle_slots": beat["idle_slots"], "seen_at": moment}
    if conn.execute(update(workers).where(workers.c.id == beat["worker_id"]).values(values)).rowcount:
        return
    conn.execute(delete(workers).where(workers.c.seen_at < moment - _FORGET_AFTER_S))
    new = {"id": beat["worker_id"], "version": beat["version"], "standing": beat["standing"], **values}
    conn.execute(upsert(conn, workers).values(new).on_conflict_do_nothing())
