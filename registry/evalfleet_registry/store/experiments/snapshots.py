"""Code snapshots, by digest."""

import hashlib

from sqlalchemy import Connection, select

from evalfleet_registry.refusals import Invalid, NotFound
from evalfleet_registry.store.db.database import Database, upsert
from evalfleet_registry.store.schema import snapshots


def put(database: Database, digest: str, archive: bytes) -> None:
    if hashlib.sha256(archive).hexdigest() != digest:
        raise Invalid(f"The snapshot's SHA-256 is not {digest}.")
    with database.write() as conn:
        insert = upsert(conn, snapshots).values(digest=digest, size=len(archive), archive=archive)
        conn.execute(insert.on_conflict_do_nothing())


def get(conn: Connection, digest: str) -> bytes:
    archive: bytes | None = conn.scalar(select(snapshots.c.archive).where(snapshots.c.digest == digest))
    if archive is None:
        raise NotFound(f"There is no code snapshot {digest}.")
    return archive
