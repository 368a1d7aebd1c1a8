"""A worker's unpacked code snapshots. Several workers may share the folder."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

from evalfleet_core.client.registry import Registry
from evalfleet_workers.project.snapshot import unpack

KEPT_SNAPSHOTS = 5


class Checkout:
    """An unpacked snapshot, which is not evicted until this is closed."""

    def __init__(self, registry: Registry, cache: Path, digest: str) -> None:
        if not (digest.isalnum() and digest.isascii()):
            raise ValueError(f"{digest!r} is not a snapshot's digest.")
        self.root = cache / digest
        cache.mkdir(parents=True, exist_ok=True)
        while True:
            if not self.root.is_dir():
                unpack(registry.snapshot(digest), self.root)
            with suppress(FileNotFoundError):
                self._fd = os.open(self.root, os.O_RDONLY)
                fcntl.flock(self._fd, fcntl.LOCK_SH)
                if self.root.is_dir():
                    break
                self.close()  # Another worker evicted it just now.
        os.utime(self.root)
        with suppress(FileNotFoundError):
            _evict(cache)

    def close(self) -> None:
        os.close(self._fd)


def _evict(cache: Path) -> None:
    """Remove all but the most recently used, sparing those in use."""
    folders = [folder for folder in cache.iterdir() if folder.name.isalnum()]
    for folder in sorted(folders, key=lambda folder: folder.stat().st_mtime)[:-KEPT_SNAPSHOTS]:
        fd = os.open(folder, os.O_RDONLY)
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Renamed first, so that a kill part-way leaves no folder that passes for a whole snapshot.
            shutil.rmtree(folder.rename(cache / f"evicted{folder.name}"))
        os.close(fd)
