"""A snapshot's files on disk, and telling them from what trials have since written among them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from evalfleet_core.model.experiments import Code


class Unpacked(NamedTuple):
    """A checkout. All its files were given one modification time, so one with another has been written."""

    top: Path
    stamp_ns: int

    @classmethod
    def at(cls, root: Path, code: Code) -> "Unpacked":
        return cls(top_of(root.resolve(), code), (root / code["eval_file"]).stat().st_mtime_ns)

    def holds(self, path: str | Path) -> bool:
        """Say whether the path leads to a file just as the snapshot has it."""
        try:
            return os.stat(path).st_mtime_ns == self.stamp_ns  # noqa: PTH116
        except OSError:
            return False

    def names(self) -> Iterator[Path]:
        """Yield the path of each such file from the top."""
        for parent, _, files in os.walk(self.top):
            paths = (Path(parent, name) for name in files)
            yield from (path.relative_to(self.top) for path in paths if self.holds(path))


def top_of(root: Path, code: Code) -> Path:
    """Return the folder that holds both a project's root and the code that is pinned beside it."""
    return Path(os.path.normpath(root.joinpath(*[".."] * len(Path(code.get("place", ".")).parts))))
