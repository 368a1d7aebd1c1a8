"""How long the store has been reachable.

A worker cannot renew its leases while the registry or the database is away. So no lease expires until the
store has been back for a whole lease, and an outage costs no attempts.
"""

from typing import NamedTuple

from sqlalchemy import select

from evalfleet_registry.store.db.database import Database, lease_s, now, upsert
from evalfleet_registry.store.schema import uptime

_OUTAGE_LEASES = 0.5
"""Workers and orchestrators call far more often than this, so a longer silence is an outage."""
_RECORD_EVERY_LEASES = 0.05


class Clock(NamedTuple):
    now: float
    settled: bool
    """Whether every live worker has had a whole lease in which to be heard."""


def tick(database: Database) -> Clock:
    """Note that the store is reachable now."""
    with database.read() as conn:
        moment, lease, row = now(conn), lease_s(conn), conn.execute(select(uptime)).first()
    since = moment if row is None or moment - row.seen_at > _OUTAGE_LEASES * lease else row.since
    if row is None or moment - row.seen_at > _RECORD_EVERY_LEASES * lease:
        with database.write() as conn:
            values = {"since": since, "seen_at": moment}
            insert = upsert(conn, uptime).values(key=1, **values)
            newer = uptime.c.seen_at < moment
            conn.execute(insert.on_conflict_do_update(index_elements=["key"], set_=values, where=newer))
    return Clock(moment, moment - since >= lease)
