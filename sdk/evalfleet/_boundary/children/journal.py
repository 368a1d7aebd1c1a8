"""How a child process tells its trial of blocks and tool calls: lines in a file, made when first needed.

A file reaches back from any descendant, however it was started, and holds what one wrote before it was killed.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    from pathlib import Path

    from evalfleet._runtime.trial import Trial

path: str | None = None
_reader: int | None = None
"""The id of the process that runs the trials."""
_is_shared = False
"""Whether another process may know the path."""


def open_here(folder: "Path") -> None:
    """Make this process the one that its descendants report to, in its host folder."""
    global path, _reader
    path, _reader = f"{folder}/journal", os.getpid()


def share() -> str | None:
    """Return the path, for a child."""
    global _is_shared
    _is_shared = True
    return path


def is_a_child() -> bool:
    return _reader != os.getpid()


def may_have_lines() -> bool:
    return _is_shared and not is_a_child()


def write(trial: "Trial | None", kind: str, content: object) -> None:
    line = json.dumps([trial and trial.number, kind, content]).encode() + b"\n"
    with suppress(OSError):
        while path:
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
                _lock(file)
                if os.fstat(file.fileno()).st_nlink:  # Otherwise the reader has just taken it.
                    file.write(line)
                    return


def take() -> Iterator[tuple[int | None, str, Any]]:
    """Yield and remove what has been written: a trial's number, a kind and its content."""
    if not (may_have_lines() and path and os.access(path, os.F_OK)):
        return
    lines = []
    with suppress(FileNotFoundError), open(path, "rb") as file:  # noqa: PTH123
        _lock(file)
        if os.fstat(file.fileno()).st_nlink:
            lines = file.readlines()
            os.unlink(path)  # noqa: PTH108
    for line in lines:
        with suppress(ValueError):  # Its writer was killed.
            yield json.loads(line)


def _lock(file: BinaryIO) -> None:
    import fcntl  # Windows lacks it, and must be able to import `@tool`.

    fcntl.flock(file, fcntl.LOCK_EX)


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=share)
