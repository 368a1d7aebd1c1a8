"""The working directory for an embedded trial of other code than the folder holds, such as a baseline's.

It is a copy of the user's folder as that code knew it. So whatever follows a relative path finds the pinned
files, be it a listing, native code or a child program. What no snapshot holds is linked to where it is.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def lay_out(copy: Path, checkout: Path, top: Path, newer: Iterable[Path], cwd: Path) -> Path:
    """Have `copy` stand for the file system, with the checkout at `top`, and return where `cwd` is in it.

    `newer` names the files of the code that the user's folder does hold. Those that the checkout lacks stay away.
    """

    def copied(path: Path) -> Path:
        return copy / path.relative_to("/")

    folders = {cwd, *cwd.parents, *top.parents}
    for parent, _, files in os.walk(checkout):
        folders.add(folder := top / Path(parent).relative_to(checkout))
        copied(folder).mkdir(parents=True, exist_ok=True)
        for name in files:
            if not os.path.islink(file := f"{parent}/{name}"):  # noqa: PTH114
                copied(folder / name).hardlink_to(file)
    copied(cwd).mkdir(parents=True, exist_ok=True)
    hidden = {up for path in newer for up in (path, *path.parents) if up.is_relative_to(top)}
    hidden.add(copy.resolve().parents[1])  # evalfleet's home, which would lead back here.
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for path in folder.iterdir():
                if path not in hidden and not os.path.lexists(copied(path)):
                    copied(path).symlink_to(path)
    return copied(cwd)
