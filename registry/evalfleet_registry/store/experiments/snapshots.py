"""Code snapshots and their pieces, which `evalfleet_core.snapshots` describes.

A piece is kept while a snapshot has it, and a snapshot while an experiment uses it or is about to.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import cast

from sqlalchemy import Connection, delete, func, or_, select, update

from evalfleet_core.base.batches import batched
from evalfleet_core.snapshots import File, decompress, digest_of, listed, snapshot_digest
from evalfleet_registry.refusals import Conflict, Invalid, NotFound
from evalfleet_registry.store.db.database import PAGE_BYTES, Database, now, then_rest, upsert
from evalfleet_registry.store.schema import experiments, pieces, snapshots

UPLOAD_S = 6 * 3600
"""How long a snapshot is kept for an experiment that has yet to be created."""
_PER_QUERY = 500
_MAX_LACKING = 20_000


def offer(database: Database, digest: str, listing_digests: Sequence[str]) -> list[str]:
    """Keep a snapshot for an experiment to come, and return some of the pieces that it lacks, if any."""
    if snapshot_digest(listing_digests) != digest:
        raise Invalid(f"The snapshot's digest is not {digest}.")
    with database.write() as conn:
        offered = {"offered_at": now(conn)}
        insert = upsert(conn, snapshots).values(digest=digest, listing=listing_digests, **offered)
        conn.execute(insert.on_conflict_do_update(index_elements=["digest"], set_=offered))
    with database.read() as conn:
        if lacking := list(_lacking(conn, listing_digests)):
            return lacking
        try:
            wanted = (piece for file in files(conn, digest) for piece in file.pieces)
            return list(dict.fromkeys(islice(_lacking(conn, wanted), _MAX_LACKING)))
        except ValueError as error:
            raise Invalid(f"The snapshot is damaged: {error}.") from None


def add_pieces(database: Database, sent: Iterable[bytes]) -> None:
    try:
        by_digest = {digest_of(decompress(frame)): frame for frame in sent}
    except ValueError as error:
        raise Invalid(f"The snapshot is damaged: {error}.") from None
    # In one order, so that two uploads cannot deadlock.
    if rows := [{"digest": digest, "data": by_digest[digest]} for digest in sorted(by_digest)]:
        with database.write() as conn:
            conn.execute(upsert(conn, pieces).on_conflict_do_nothing(), rows)


def use(conn: Connection, digest: str) -> None:
    """Note that an experiment is being created with this snapshot, which from now on keeps it."""
    if not conn.execute(update(snapshots).filter_by(digest=digest).values(offered_at=None)).rowcount:
        raise Conflict(f"The code snapshot {digest[:12]} has been deleted. Run the eval again.")


def listing(conn: Connection, digest: str) -> list[str]:
    if (found := conn.scalar(select(snapshots.c.listing).filter_by(digest=digest))) is None:
        raise NotFound(f"There is no code snapshot {digest}.")
    return cast(list[str], found)


def frames(conn: Connection, digests: Sequence[str]) -> list[bytes]:
    query = select(pieces.c.digest, pieces.c.data).where(pieces.c.digest.in_(digests))
    found: dict[str, bytes] = dict(conn.execute(query).all())
    if lacking := set(digests) - found.keys():
        raise NotFound(f"There is no piece {min(lacking)} of a code snapshot.")
    return [found[digest] for digest in digests]


def files(conn: Connection, digest: str) -> Iterator[File]:
    for piece in listing(conn, digest):
        yield from _listed(conn, piece)


def free_unused(database: Database) -> int:
    """Drop the snapshots that no experiment uses, and the pieces that only they had. Return the bytes dropped."""
    with _alone(database) as conn:
        plans = conn.scalars(select(experiments.c.plan).execution_options(yield_per=_PER_QUERY))
        used = {plan["code"]["digest"] for plan in plans if plan and plan["code"]}
        offered_at = snapshots.c.offered_at
        settled = select(snapshots.c.digest).where(
            or_(offered_at.is_(None), offered_at < now(conn) - UPLOAD_S)
        )
        for digests in _batches(set(conn.scalars(settled)) - used):
            conn.execute(delete(snapshots).where(snapshots.c.digest.in_(digests)))
    kept = _Kept()
    with database.read() as conn:
        kept.update(conn)
        sizes = select(pieces.c.digest, func.length(pieces.c.data)).execution_options(yield_per=_PER_QUERY)
        unused = {digest: size for digest, size in conn.execute(sizes) if digest not in kept.pieces}
    freed = 0
    for digests in batched(unused, unused.__getitem__, PAGE_BYTES, _PER_QUERY):
        with then_rest(database), _alone(database) as conn:
            kept.update(conn)  # A snapshot that was offered meanwhile may count on some of them.
            dropped = set(digests) - kept.pieces
            conn.execute(delete(pieces).where(pieces.c.digest.in_(dropped)))
        freed += sum(unused[digest] for digest in dropped)
    return freed


class _Kept:
    """The pieces that the stored snapshots have. Each piece of a listing is read once, however many share it."""

    def __init__(self) -> None:
        self.pieces: set[str] = set()
        self._snapshots: set[str] = set()
        self._read: set[str] = set()
        self._unread: set[str] = set()

    def update(self, conn: Connection) -> None:
        for digests in _batches(set(conn.scalars(select(snapshots.c.digest))) - self._snapshots):
            self._snapshots.update(digests)
            for own in conn.scalars(select(snapshots.c.listing).where(snapshots.c.digest.in_(digests))):
                self._unread.update(own)
        self._unread -= self._read
        self.pieces |= self._unread
        for digest in self._unread:
            with suppress(NotFound, ValueError):  # It has yet to be sent, or its snapshot was refused.
                self.pieces.update(piece for file in _listed(conn, digest) for piece in file.pieces)
                self._read.add(digest)


@contextmanager
def _alone(database: Database) -> Iterator[Connection]:
    """Open a transaction during which no snapshot is offered, and no experiment takes one."""
    with database.write() as conn:
        if database.file is None:
            conn.exec_driver_sql(f"LOCK {snapshots.name} IN EXCLUSIVE MODE")
        yield conn


def _listed(conn: Connection, digest: str) -> list[File]:
    return listed(decompress(frames(conn, [digest])[0]))


def _lacking(conn: Connection, digests: Iterable[str]) -> Iterator[str]:
    for batch in _batches(digests):
        stored = set(conn.scalars(select(pieces.c.digest).where(pieces.c.digest.in_(batch))))
        yield from (digest for digest in batch if digest not in stored)


def _batches(digests: Iterable[str]) -> Iterator[list[str]]:
    return batched(digests, lambda _: 1, _PER_QUERY)
