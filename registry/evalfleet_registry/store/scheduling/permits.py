"""Rate limits that every worker shares."""

from sqlalchemy import Connection, update

from evalfleet_core.model.permits import RateLimit, schedule
from evalfleet_registry.store.db.database import now, upsert
from evalfleet_registry.store.schema import rate_limits


def reserve(conn: Connection, workspace_id: str, limit: RateLimit, count: int) -> tuple[float, list[float]]:
    """The database's time, and on its clock the times of that many permits."""
    key = {"workspace_id": workspace_id, "name": limit.name}
    # The update changes nothing. It locks the row, and gives it back.
    lock = upsert(conn, rate_limits).values(**key, booked_until=0)
    lock = lock.on_conflict_do_update(index_elements=list(key), set_={"name": limit.name})
    booked_until = conn.execute(lock.returning(rate_limits.c.booked_until)).scalar_one()
    moment = now(conn)
    times, booked_until = schedule(limit, count, moment, booked_until)
    conn.execute(update(rate_limits).filter_by(**key).values(booked_until=booked_until))
    return moment, times
