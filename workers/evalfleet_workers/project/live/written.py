"""The user's files that trials write. Such a file is their state and no part of the code, so it is not pinned."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from evalfleet_core.base.settings import Settings


class Written:
    """Each has a mark in evalfleet's home, so that no later run builds on an old copy of it."""

    def __init__(self) -> None:
        self._marks = Settings.from_env().home.absolute() / "snapshots" / "written"
        self._added: set[str] = set()

    def add(self, path: str) -> None:
        if path not in self._added:
            self._added.add(path)
            with suppress(OSError):
                self._marks.mkdir(parents=True, exist_ok=True)
                self._mark(path).touch()

    def has(self, path: str) -> bool:
        return path in self._added or os.access(self._mark(path), os.F_OK)

    def _mark(self, path: str) -> Path:
        return self._marks / hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()
