"""Finding the pinned files that the user has edited since.

Nothing tells who changed a file. One that changes while trials run may be the work of their programs or native code,
unless it is source code.
"""

import functools
import os
from contextlib import suppress
from pathlib import Path

from evalfleet_core.model.experiments import Code
from evalfleet_workers.project.live.written import Written
from evalfleet_workers.project.opening import digest_of_file
from evalfleet_workers.project.unpacked import Unpacked

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".tsx", ".sh", ".bash", ".rb", ".pl", ".php")
SOURCE = (*_SCRIPTS, ".lua", ".r", ".R", ".jl", ".sql", ".go", ".rs", ".java")


def live_roots(code: Code, cwd: Path) -> list[Path]:
    """Return where the project may be on this machine: around the working directory, or where it was pinned."""
    around = [up for up in (cwd, *cwd.parents) if os.access(up / code["eval_file"], os.F_OK)][:1]
    return [*around, *([Path(code["origin"])] if "origin" in code else [])]


class Edits:
    """The user's folder at `top`, held against a checkout."""

    def __init__(self, top: Path, unpacked: Unpacked) -> None:
        self.top, self._unpacked = top, unpacked
        self._written = Written()
        self._same: dict[Path, int] = {}
        """When each file had last changed, as it was found to be as pinned."""

    def any_before(self, moment: float) -> bool:
        """Say whether any file was edited before this time, at which no trial had started."""

        def is_older(path: Path) -> bool:
            witness = next(up for up in (path, *path.parents) if os.access(up, os.F_OK))
            return witness.stat().st_ctime < moment

        return any(self._is_edited(name) and is_older(self.top / name) for name in self._names)

    def any_to_source(self) -> bool:
        return any(map(self._is_edited, self._source))

    def is_source(self, path: str) -> bool:
        """Say whether this is the whole path of one of the user's source files."""
        return path.startswith(f"{self.top}/") and Path(path).relative_to(self.top) in self._source

    @functools.cached_property
    def _names(self) -> list[Path]:
        return list(self._unpacked.names())

    @functools.cached_property
    def _source(self) -> set[Path]:
        top = self._unpacked.top
        return {name for name in self._names if name.suffix in SOURCE or os.access(top / name, os.X_OK)}

    def _is_edited(self, name: Path) -> bool:
        live, pinned = self.top / name, self._unpacked.top / name
        with suppress(OSError):
            changed_ns = live.stat().st_ctime_ns
            if self._same.get(name) == changed_ns or digest_of_file(live) == digest_of_file(pinned):
                self._same[name] = changed_ns
                return False
        return self._unpacked.holds(pinned) and not self._written.has(str(live))
