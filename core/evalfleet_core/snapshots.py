"""The form in which a code snapshot is sent and stored.

Each file is cut into pieces, which are named by their SHA-256 and compressed one by one. The snapshot's listing has
a line for each file, and is cut into pieces too. So two snapshots share all but what differs between them, and no
process ever holds more than a few pieces.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import zstandard

from evalfleet_core.base.batches import batched
from evalfleet_core.base.values import to_json

MAX_BYTES = 1_000_000_000
MAX_FILES = 100_000
PIECE_BYTES = 512 * 1024
"""A request with one piece passes a proxy that allows 1 MiB, as nginx does by default."""
MAX_PIECES_READ = 500
"""In one request."""

_LINES_PER_PIECE = 256
_LENGTH_BYTES = 4


class File(NamedTuple):
    """A line of a listing."""

    path: str
    """From the project's root, so that of code beside it starts with `../`. An empty folder's ends in a slash."""
    size: int
    executable: bool
    pieces: list[str]


def digest_of(piece: bytes) -> str:
    return hashlib.sha256(piece).hexdigest()


def snapshot_digest(listing: Iterable[str]) -> str:
    """Return a snapshot's digest, given those of its listing's pieces."""
    return digest_of("".join(listing).encode())


def listing_pieces(files: Iterable[File]) -> Iterator[bytes]:
    """Cut a listing between lines, at places that depend on the paths alone, so a new file changes one piece."""
    lines: list[bytes] = []

    def joined() -> Iterator[bytes]:
        return map(b"".join, batched(lines, len, PIECE_BYTES))

    for file in files:
        lines.append(f"{to_json(file)}\n".encode())
        if zlib.crc32(to_json(file.path).encode()) % _LINES_PER_PIECE == 0:
            yield from joined()
            lines = []
    yield from joined()


def listed(piece: bytes) -> list[File]:
    """Read a piece of a listing."""
    try:
        files = [File(*json.loads(line)) for line in piece.splitlines()]
    except (TypeError, ValueError, RecursionError):
        raise ValueError("its listing cannot be read") from None
    for file in files:
        if list(map(type, file)) != [str, int, bool, list] or any(
            type(one) is not str for one in file.pieces
        ):
            raise ValueError("its listing cannot be read")
    return files


def compress(piece: bytes) -> bytes:
    return zstandard.compress(piece)


def decompress(frame: bytes) -> bytes:
    try:
        if 0 < zstandard.frame_content_size(frame) <= PIECE_BYTES:
            return zstandard.decompress(frame)
    except zstandard.ZstdError:
        pass
    raise ValueError(f"a piece is not a Zstandard frame of up to {PIECE_BYTES:,} bytes")


def join_frames(frames: Iterable[bytes]) -> bytes:
    """Make a body of compressed pieces, each after its length."""
    return b"".join(part for frame in frames for part in (len(frame).to_bytes(_LENGTH_BYTES), frame))


def split_frames(body: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(body):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(body[end:start])
        yield body[start:end]
