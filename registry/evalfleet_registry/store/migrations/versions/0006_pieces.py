"""Store code snapshots as pieces that they share, and give each experiment a place for its package lists.

Each archive is cut up as `evalfleet_core.snapshots` does at this revision. It keeps its digest, which plans cite.
"""

import hashlib
import io
import json
import zipfile
from collections.abc import Callable, Iterator

import sqlalchemy as sa
import zstandard
from alembic import op

revision = "0006"
down_revision = "0005"

_PIECE_BYTES = 512 * 1024


def upgrade() -> None:
    op.create_table(
        "package_lists",
        sa.Column("experiment_key", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("packages", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("experiment_key", "digest", name=op.f("pk_package_lists")),
    )
    op.create_table(
        "pieces",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_pieces")),
    )
    conn, listings = op.get_bind(), []

    def store(piece: bytes) -> str:
        row = {"digest": hashlib.sha256(piece).hexdigest(), "data": zstandard.compress(piece)}
        conn.execute(sa.text("INSERT INTO pieces VALUES (:digest, :data) ON CONFLICT DO NOTHING"), row)
        return str(row["digest"])

    for digest in conn.scalars(sa.text("SELECT digest FROM snapshots")).all():
        own = {"digest": digest}
        archive = conn.scalar(sa.text("SELECT archive FROM snapshots WHERE digest = :digest"), own)
        conn.execute(sa.text("DELETE FROM snapshots WHERE digest = :digest"), own)
        try:
            listings.append(own | {"listing": json.dumps(list(map(store, _listing(archive, store))))})
        except zipfile.BadZipFile:
            continue  # No worker could ever unpack it, and it must not keep the store from opening.
    op.drop_table("snapshots")
    snapshots = op.create_table(
        "snapshots",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("listing", sa.Text(), nullable=False),
        sa.Column("offered_at", sa.Double()),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_snapshots")),
    )
    op.bulk_insert(snapshots, listings)


def _listing(archive: bytes, store: Callable[[bytes], str]) -> Iterator[bytes]:
    """Store the archive's files, and yield the pieces of their listing."""
    lines = bytearray()
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        for member in opened.infolist():
            pieces = []
            with opened.open(member) as file:
                while piece := file.read(_PIECE_BYTES):
                    pieces.append(store(piece))
            executable = bool(member.external_attr >> 16 & 0o100)
            line = json.dumps([member.filename, member.file_size, executable, pieces]).encode() + b"\n"
            if len(lines) + len(line) > _PIECE_BYTES:
                yield bytes(lines)
                lines.clear()
            lines += line
    if lines:
        yield bytes(lines)
