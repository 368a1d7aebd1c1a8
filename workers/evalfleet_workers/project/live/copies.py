"""A copy of the user's folder with a snapshot's files, for trials of code that the folder no longer holds.

Whatever follows a relative path in it finds the pinned files, be it a listing, native code or a child program. What
the snapshot lacks is linked to where it is.
"""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from evalfleet_core.base.settings import Settings
from evalfleet_workers.project.live.written import Written
from evalfleet_workers.project.unpacked import Unpacked

log = logging.getLogger(__name__)

_ROOT = "root"
_PINNED = "pinned.json"
_JOURNALS = ("-wal", "-shm", "-journal", ".wal")
"""A database's journal would damage any other version of it."""
_DERIVED = (*_JOURNALS, "__pycache__")


def lay_out(
    copy: Path, unpacked: Unpacked, top: Path, cwd: Path, hidden: Collection[Path], state: Written | None
) -> Path:
    """Have `copy` stand for the file system, with the checkout at `top`, and return where `cwd` is in it.

    The user's `hidden` files stay away, and those that are `state` are linked although the snapshot has them.
    """

    def copied(path: Path) -> Path:
        return copy / _ROOT / path.relative_to("/")

    folders = {cwd, *cwd.parents, *top.parents}
    folders.update(top / Path(parent).relative_to(unpacked.top) for parent, _, _ in os.walk(unpacked.top))
    for folder in folders:
        copied(folder).mkdir(parents=True, exist_ok=True)
    for name in unpacked.names():
        if not (state and state.has(str(top / name))):
            copied(top / name).hardlink_to(unpacked.top / name)
    away = {up for path in hidden for up in (path, *path.parents) if up.is_relative_to(top)}
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for path in folder.iterdir():
                if not (path in away or path.name.endswith(_DERIVED) or os.path.lexists(copied(path))):
                    copied(path).symlink_to(path)
    return copied(cwd)


def keep_writes(copy: Path, unpacked: Unpacked, top: Path) -> None:
    """Leave word for `hand_back`, which a later process calls if this one is killed."""
    stamps = {str(top / name): unpacked.stamp_ns for name in unpacked.names()}
    (draft := copy / "draft").write_text(json.dumps(stamps))
    draft.replace(copy / _PINNED)


def hand_back(copy: Path) -> None:
    """Move what trials wrote in a copy to the user's folder, where it overwrites nothing.

    If one file would, they all go to evalfleet's home instead, since they may be the parts of one database.
    """
    if not (written := dict(_written_in(copy))):
        return
    if any(os.path.lexists(live) or live.name.endswith(_JOURNALS) for live in written.values()):
        (kept := Settings.from_env().home.absolute() / "kept").mkdir(parents=True, exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix="", dir=kept))
        common = os.path.commonpath([live.parent for live in written.values()])
        written = {path: aside / live.relative_to(common) for path, live in written.items()}
        log.warning(
            "Trials worked in a copy of %s, since it was edited. What they wrote is in %s.", common, aside
        )
    for path, place in written.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, place)


def linked_file(path: str) -> str | None:
    """Return the user's file, if the path is a copy's link to one."""
    with suppress(OSError):
        if path.endswith(f"/{_ROOT}{(target := os.readlink(path))}"):  # noqa: PTH115
            return target
    return None


def _written_in(copy: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each file that trials made or changed, with its place in the user's folder."""
    if not (copy / _PINNED).exists():
        return
    stamps = json.loads((copy / _PINNED).read_bytes())
    for parent, folders, files in os.walk(copy / _ROOT):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for path in (Path(parent, name) for name in (*files, *links)):
            live = "/" / path.relative_to(copy / _ROOT)
            # The time alone does not tell, since `cp -p` gives a new file that of a pinned one.
            is_pinned = path.lstat().st_mtime_ns == stamps.get(str(live))
            if not (is_pinned or linked_file(str(path)) or path.suffix == ".pyc"):
                yield path, live
