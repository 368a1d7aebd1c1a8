"""A worker's copies of code snapshots. Several workers may share the folder.

Each experiment gets a checkout of its own, so what its trials write is gone with it. Only pieces are kept for
later ones, and each is checked against its digest whenever it is used.
"""

import fcntl
import itertools
import os
import posixpath
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from evalfleet_core import snapshots
from evalfleet_core.base.batches import batched
from evalfleet_core.client.snapshots import Snapshots
from evalfleet_core.model.experiments import Code
from evalfleet_core.snapshots import MAX_PIECES_READ, PIECE_BYTES, File, decompress, digest_of, listed
from evalfleet_workers.project.live.copies import hand_back
from evalfleet_workers.project.unpacked import Unpacked

KEPT_BYTES = 2 * snapshots.MAX_BYTES
_PIECES = "pieces"
_CHECKOUT = re.compile(r"[0-9a-f]{12}-\d+|[0-9a-f]{64}")
"""The second form is the first release's. The folder may be one of the user's, so nothing else is removed."""
_BATCH_BYTES = 4 * PIECE_BYTES


class Checkout:
    """A snapshot's files, until this is closed. With `keep`, what had to be fetched is kept for later ones."""

    def __init__(self, source: Snapshots, cache: Path, code: Code, *, keep: bool) -> None:
        if not (code["digest"].isalnum() and code["digest"].isascii()):
            raise ValueError(f"{code['digest']!r} is not a snapshot's digest.")
        cache.mkdir(parents=True, exist_ok=True)
        _sweep(cache)
        self._closing = ExitStack()
        self._cache, self.code = cache, code
        self._folder = self.own_folder()
        # An even second in the past, which every file system keeps, and no later write has.
        self.unpacked = Unpacked(self._folder, (int(time.time()) // 2 - 1) * 2 * 10**9)
        try:
            self._place = code.get("place", ".")
            self.root = self.path(".")
            self.root.mkdir(parents=True, exist_ok=True)
            self._pieces = pieces = _Pieces(source, cache / _PIECES if keep else None)
            self._write(pieces.files(code["digest"]), pieces)
            pieces.evict()
        except BaseException:
            self.close()
            raise

    def path(self, name: str) -> Path:
        """Return the place of a path that is given from the project's root."""
        inside = posixpath.normpath(posixpath.join(self._place, name))
        if inside.split("/")[0] in ("", ".."):
            raise ValueError(f"It holds a path outside itself: {name!r}.")
        return self._folder / inside

    def link(self, files: Mapping[str, Path]) -> None:
        """Let the eval see files of this machine, such as `.env`, without copying them."""
        for name, target in files.items():
            with suppress(FileExistsError):
                self.path(name).symlink_to(target)

    def files_of(self, other: Code) -> list[File]:
        return self._pieces.files(other["digest"])

    def close(self) -> None:
        self._closing.close()

    def own_folder(self) -> Path:
        """Return a new folder, which goes when this is closed."""
        folder, fd = _new_folder(self._cache, self.code["digest"][:12])
        self._closing.callback(os.close, fd)
        self._closing.callback(_remove, folder)
        return folder

    def _write(self, files: list[File], pieces: "_Pieces") -> None:
        """Write the files. None is a link, so none can redirect a later one."""
        contents = pieces.read(
            (digest, min(file.size, PIECE_BYTES)) for file in files for digest in file.pieces
        )
        for file in files:
            path = self.path(file.path)
            is_folder = file.path.endswith("/")
            (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
            if not is_folder:
                with path.open("wb") as opened:
                    opened.writelines(itertools.islice(contents, len(file.pieces)))
                path.chmod(0o755 if file.executable else 0o644)
                os.utime(path, ns=(self.unpacked.stamp_ns,) * 2)


class _Pieces:
    """Pieces by digest, from the folder that keeps them, if there is one, or else from the registry."""

    def __init__(self, source: Snapshots, folder: Path | None) -> None:
        self._source = source
        self._folder = folder
        self._grown = False

    def files(self, snapshot: str) -> list[File]:
        listing = self.read((digest, PIECE_BYTES) for digest in self._source.listing(snapshot))
        return [file for piece in listing for file in listed(piece)]

    def read(self, wanted: Iterable[tuple[str, int]]) -> Iterator[bytes]:
        """Yield the pieces in order, given each one's digest and the most that it may hold."""
        for batch in batched(wanted, lambda piece: piece[1], _BATCH_BYTES, MAX_PIECES_READ):
            found = {digest: self._kept(digest) for digest in dict(batch)}
            if lacking := [digest for digest, piece in found.items() if not piece]:
                for digest, frame in zip(lacking, self._source.frames(lacking), strict=True):
                    found[digest] = decompress(frame)
                    if digest_of(found[digest]) != digest:
                        raise ValueError(f"The registry's piece {digest} is damaged.")
                    self._keep(digest, frame)
            yield from (found[digest] for digest, _ in batch)

    def evict(self) -> None:
        """Remove the least recently used that are past the limit."""
        if not (self._folder and self._grown):
            return
        room = KEPT_BYTES
        with suppress(OSError):  # Another worker is at it too.
            kept = [(entry.stat(), entry.path) for entry in os.scandir(self._folder)]
            for own, path in sorted(kept, key=lambda piece: -piece[0].st_mtime):
                if (room := room - max(own.st_size, own.st_blksize)) < 0:
                    Path(path).unlink()

    def _kept(self, digest: str) -> bytes:
        if self._folder and digest.isalnum():
            with suppress(OSError, ValueError):
                piece = decompress((self._folder / digest).read_bytes())
                if digest_of(piece) == digest:
                    os.utime(self._folder / digest)
                    return piece
        return b""

    def _keep(self, digest: str, frame: bytes) -> None:
        if self._folder:
            self._grown = True
            with suppress(OSError):  # The checkout does not depend on it.
                self._folder.mkdir(exist_ok=True)
                (self._folder / digest).write_bytes(frame)


def _new_folder(cache: Path, name: str) -> tuple[Path, int]:
    """Make an empty folder, and return it with the descriptor that keeps others from sweeping it away."""
    for number in itertools.count():
        folder = cache / f"{name}-{number}"
        with suppress(FileExistsError):
            folder.mkdir(0o700)
            if (fd := _lock(folder)) is not None:
                return folder, fd
    raise AssertionError


def _lock(folder: Path) -> int | None:
    """Lock a folder, unless someone else has it or has just removed it."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(fd), folder.stat()):
            return fd
    except (BlockingIOError, FileNotFoundError):
        pass
    os.close(fd)
    return None


def _sweep(cache: Path) -> None:
    """Remove the checkouts of workers that were killed."""
    for folder in cache.iterdir():
        with suppress(OSError):
            if _CHECKOUT.fullmatch(folder.name) and (fd := _lock(folder)) is not None:
                _remove(folder)
                os.close(fd)


def _remove(folder: Path) -> None:
    with suppress(OSError):  # What could not be handed back stays for the next sweep.
        hand_back(folder)
        shutil.rmtree(folder, ignore_errors=True)
