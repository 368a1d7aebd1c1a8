"""Marking the processes that a trial starts, and ending them.

A mark is a path inside the trial's folder. A process is the trial's if its environment has the mark, if the trial
noted it as it started, or if it descends from such a one. Nothing else is signalled. Finding them takes Linux's /proc.
"""

import functools
import io
import os
import signal
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

VARIABLE = "EVALFLEET_STARTED_BY"
_PROC = Path("/proc")
_OF_THE_KERNEL = 0x200000
_DYING_S = 2.0
_POLL_S = 0.002


class _Process(NamedTuple):
    pid: int
    parent: int
    group: int
    started_at: int
    """In ticks since the machine started. With it, a pid that has been used again is not taken for this one."""


def identity(pid: int) -> str | None:
    """Return a line that names this process, and will never name another."""
    return _identity(process) if (process := _read(pid)) else None


def end(mark: Path, noted: Collection[str]) -> None:
    """Kill the processes with this mark or one below it, those with these identities, and all their descendants."""
    stopped: set[str] = set()
    deadline = time.monotonic() + _DYING_S
    while (found := _find(mark, {*noted, *stopped})) and time.monotonic() < deadline:
        # They are first stopped, or a child born meanwhile would lose the parent that shows whose it is.
        identities = set(map(_identity, found))
        are_all_stopped = identities <= stopped
        stopped |= identities
        for process in found:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(process.pid, signal.SIGKILL if are_all_stopped else signal.SIGSTOP)
        time.sleep(_POLL_S)
    for process in found:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, signal.SIGKILL)


def _find(mark: Path, known: Collection[str]) -> list[_Process]:
    entry = os.fsencode(f"\0{VARIABLE}={mark}/")
    others = list(_processes())
    found = {each.pid: each for each in others if _identity(each) in known or _has(each.pid, entry)}
    while more := [p for p in others if p.pid not in found and (p.parent in found or p.group in found)]:
        found |= {each.pid: each for each in more}
    return list(found.values())


def _processes() -> Iterator[_Process]:
    # Outside a container, most entries are the kernel's threads, and process 2 is the parent of them all.
    kernels = [] if _read(2) else _file(2, "task/2/children").decode().split()
    with suppress(FileNotFoundError):
        for name in set(os.listdir(_PROC)).difference(kernels, [str(os.getpid())]):  # noqa: PTH208
            if name.isdecimal() and (process := _read(int(name))):
                yield process


def _read(pid: int) -> _Process | None:
    """Return the process, unless it has ended or is a thread of the kernel's."""
    try:
        state, parent, group, *rest = _file(pid, "stat").rpartition(b")")[2].split()
    except ValueError:
        return None
    if state in b"ZX" or int(rest[3]) & _OF_THE_KERNEL:
        return None
    return _Process(pid, int(parent), int(group), int(rest[16]))


def _has(pid: int, entry: bytes) -> bool:
    return entry in b"\0" + _file(pid, "environ")


def _file(pid: int, name: str) -> bytes:
    try:
        # Not `open`, which a runner wraps: this reads two files of every process on the machine.
        with io.FileIO(f"{_PROC}/{pid}/{name}") as file:
            return file.readall()
    except OSError:
        return b""


def _identity(process: _Process) -> str:
    return f"{process.pid} {process.started_at} {_numbering()}"


@functools.cache
def _numbering() -> str:
    """Name what pids are unique within. A temporary folder may outlast a reboot, or be shared by containers."""
    with suppress(OSError):
        return f"{(_PROC / 'sys/kernel/random/boot_id').read_text().strip()} {(_PROC / 'self/ns/pid').readlink()}"
    return ""
