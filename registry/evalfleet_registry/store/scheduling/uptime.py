"""The record of how long the store has been reachable."""

from sqlalchemy import select

from evalfleet_registry.store.db.database import Database, lease_s, now, upsert
from evalfleet_registry.store.scheduling.policy import Clock
from evalfleet_registry.store.schema import uptime

_RECORDS_PER_LEASE = 20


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
