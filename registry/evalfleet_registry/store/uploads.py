"""The parts of a request's body that a proxy found too large. They wait in the store, so any registry may join them."""

from sqlalchemy import delete, func, select

from evalfleet_registry.refusals import Refusal
from evalfleet_registry.store.db.database import Database, now, upsert
from evalfleet_registry.store.schema import upload_parts

_ABANDONED_AFTER_S = 3600


class Incomplete(Refusal):
    """Some of an upload's parts are not there, so it must be sent again."""

    status, code = 503, "upload_incomplete"


def put(database: Database, upload_id: str, start: int, content: bytes) -> None:
    with database.write() as conn:
        moment = now(conn)
        conn.execute(delete(upload_parts).where(upload_parts.c.created_at < moment - _ABANDONED_AFTER_S))
        part = {"upload_id": upload_id, "start": start, "content": content, "created_at": moment}
        conn.execute(upsert(conn, upload_parts).on_conflict_do_nothing(), part)


def take(database: Database, upload_id: str, size_bytes: int) -> bytes:
    """Join an upload's parts and forget them. No more than `size_bytes` are read."""
    own = upload_parts.c.upload_id == upload_id
    with database.write() as conn:
        stored_bytes = conn.scalar(select(func.sum(func.length(upload_parts.c.content))).where(own))
        in_order = select(upload_parts.c.content).where(own).order_by(upload_parts.c.start)
        body = b"".join(conn.scalars(in_order)) if stored_bytes == size_bytes else b""
        conn.execute(delete(upload_parts).where(own))
    if len(body) != size_bytes:
        raise Incomplete(f"Only {stored_bytes or 0:,} of an upload's {size_bytes:,} bytes have arrived.")
    return body
