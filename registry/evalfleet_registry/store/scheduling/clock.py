"""The clock that leases run on: the store's own, which may stop with the store, or be set back."""

from collections.abc import Callable

from sqlalchemy import Connection, select, update

from evalfleet_registry.store.db.database import later, lease_s, now, now_later, upsert
from evalfleet_registry.store.scheduling.policy import Clock
from evalfleet_registry.store.schema import experiments, leases, rate_limits, uptime, webhooks, workers

_RECORDS_PER_LEASE = 20
_UPTIME = select(uptime.c.seen_at, uptime.c.since)
_TIMES_OF_EVENTS = (workers.c.seen_at, experiments.c.driven_at, leases.c.sent_at, leases.c.claimed_at)
_DEADLINES = (
    leases.c.expires_at,
    experiments.c.finalizer_expires_at,
    rate_limits.c.booked_until,
    webhooks.c.due_at,
)


def tick(conn: Connection) -> Callable[[], Clock]:
    """Read the store's clock `later`. Call the answer once, and last: it records that the store was reached."""
    recorded, read_now = later(conn, _UPTIME), now_later(conn)

    def record() -> Clock:
        seen_at, since = next(iter(recorded()), (0, 0))
        clock = Clock(seen_at, since, lease_s(conn)).at(read_now())
        every_s = clock.lease_s / _RECORDS_PER_LEASE
        if clock.now < seen_at - every_s:
            _follow_step_back(conn)
            return clock._replace(up_since=clock.now)
        if clock.now > seen_at + every_s:
            # Not if another request has recorded since, which may have been after a step back.
            values, unchanged = {"since": clock.up_since, "seen_at": clock.now}, uptime.c.seen_at == seen_at
            insert = upsert(conn, uptime).values(key=1, **values)
            conn.execute(insert.on_conflict_do_update(index_elements=["key"], set_=values, where=unchanged))
        return clock

    return record


def _follow_step_back(conn: Connection) -> None:
    """Move back what a step has left in the future. Like an outage, it holds off every expiry for a lease."""
    running = select(experiments.c.key).where(experiments.c.status == "running").order_by(experiments.c.id)
    conn.execute(running.with_for_update())
    seen_at = conn.execute(select(uptime.c.seen_at).with_for_update()).scalar_one()
    moment = now(conn)
    if (step_s := seen_at - moment) <= 0:  # Another request came first.
        return
    conn.execute(update(uptime).values(since=moment, seen_at=moment))
    for column in (*_TIMES_OF_EVENTS, *_DEADLINES):
        moved = update(column.table).where(column > moment).values({column: column - step_s})
        conn.execute(moved.where(experiments.c.status == "running") if column.table is experiments else moved)
