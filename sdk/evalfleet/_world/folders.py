"""Where trials keep their files, and how those and their processes are cleared whatever becomes of them.

    evalfleet-trials-XXXXXXXX/   a `HostFolder`, for one process that runs trials
    ├── lock                     held by whoever will clear it
    ├── journal                  what that process's children report
    ├── compose/                 the names of its trials' running Compose projects
    └── XXXXXXXXXXXX/            a `TrialFolder`, for one try
        ├── work/                `case.workdir`
        ├── replies/             the recorded replies that it may be given
        └── agent.started        the processes that the agent started

A trial clears its own folder. A runner's parent clears the host folder when the runner ends. If the parent was killed
too, its lock is free, which is how the next to start knows that the folder is left over.
"""

import os
import stat
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalfleet._world import containers, processes
from evalfleet_core.base.errors import EvalfleetError

if TYPE_CHECKING:
    from subprocess import Popen

VARIABLE = "EVALFLEET_TRIALS_FOLDER"
"""The variable by which a process that will run trials hears of the folder that its parent holds for it."""
_PREFIX = "evalfleet-trials-"
_LOCK = "lock"
_STARTED = ".started"

_locks: set[int] = set()


class HostFolder:
    """A new folder for one process's trials, which this process holds until `clear` is called or it exits."""

    def __init__(self) -> None:
        import fcntl  # Windows lacks it, and must be able to import `@tool`.
        import tempfile

        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        try:
            lock = os.open(draft := self.path / "draft", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError:
            self.path.rmdir()
            raise
        _locks.add(lock)
        self.clear = weakref.finalize(self, _give_up, self.path, lock, os.getpid())
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft.rename(self.path / _LOCK)


def clear_leftovers() -> None:
    """Clear this user's host folders whose holders have died."""
    import fcntl
    import tempfile

    for path in Path(tempfile.gettempdir()).resolve().glob(f"{_PREFIX}*"):
        with suppress(OSError):  # Its holder is alive, or someone else has cleared it.
            found = path.lstat()
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
                with (path / _LOCK).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _clear(path)


class TrialFolder:
    """One try's folder, which exists only once something is kept there.

    Its processes are in parts, by who started them: the agent, the scorers or the environment.
    """

    def __init__(self, host: Path) -> None:
        self._host = host
        self._path = f"{host}/{os.urandom(6).hex()}"
        self._is_closed = False
        self._ended_parts: tuple[str, ...] = ()
        self._children: dict[str, weakref.WeakSet[Popen[Any]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_children": {}}

    def has(self, name: str = "") -> bool:
        """Say whether this subfolder has been made, or with no name anything, by any of the trial's processes."""
        return os.access(f"{self._path}/{name}", os.F_OK)

    def make(self, name: str = "") -> Path:
        """Return the subfolder of this name, which is made if need be."""
        if self._is_closed:
            raise EvalfleetError("This trial has ended, and its folder has been removed.")
        self._host.mkdir(0o700, exist_ok=True)  # A cleaner of old temporary files may have taken it.
        (path := Path(self._path, name)).mkdir(parents=True, exist_ok=True)
        return path

    def mark(self, part: str) -> str:
        """Return the mark for a process that is about to start. This raises if its part has been ended."""
        if part in self._ended_parts:
            raise EvalfleetError("This trial has ended, so it can start no more processes.")
        if not self._is_closed:
            (self.make() / f"{part}{_STARTED}").touch()
        with suppress(OSError):
            (self._host / _STARTED).touch()
        return f"{self._path}/{part}/"

    def note(self, part: str, pid: int, child: "Popen[Any] | None" = None) -> None:
        """Note a process that has started, since it may drop its mark. A `child` is waited for once it is ended."""
        if child:
            self._children.setdefault(part, weakref.WeakSet()).add(child)
        if identity := processes.identity(pid):
            with suppress(OSError), Path(self._path, f"{part}{_STARTED}").open("a") as file:
                file.write(f"{identity}\n")
        if part in self._ended_parts:  # It was starting as the others were ended.
            processes.end(Path(self._path, part), [identity or ""])

    def has_started(self, part: str) -> bool:
        return self.has(f"{part}{_STARTED}")

    def forbid(self, *parts: str) -> None:
        """Let these parts start no more processes."""
        self._ended_parts += parts

    def end_processes(self, *parts: str) -> None:
        """Kill what these parts have started."""
        from subprocess import TimeoutExpired

        for part in filter(self.has_started, parts):
            processes.end(Path(self._path, part), _noted(Path(self._path, f"{part}{_STARTED}")))
            for child in list(self._children.pop(part, ())):
                with suppress(TimeoutExpired, OSError):
                    child.kill()  # Where there is no /proc, this is all that is ended.
                    child.wait(1)

    def close(self) -> None:
        """Let nothing more be kept in it."""
        self._is_closed = True

    def remove(self) -> None:
        _remove(Path(self._path))


def _give_up(path: Path, lock: int, holder: int) -> None:
    if os.getpid() == holder:
        _clear(path)
        _locks.discard(lock)
        os.close(lock)


def _clear(host: Path) -> None:
    if (host / _STARTED).exists():
        processes.end(host, [line for file in host.glob(f"*/*{_STARTED}") for line in _noted(file)])
    containers.take_down(host)
    # The lock goes last, so that a folder which is half cleared is still known for a leftover.
    with suppress(FileNotFoundError):
        for trial in host.iterdir():
            if trial.is_dir():
                _remove(trial)
    _remove(host)


def _noted(file: Path) -> list[str]:
    with suppress(OSError):
        return file.read_text(errors="replace").splitlines()
    return []


def _remove(folder: Path) -> None:
    """Remove a folder, with any that a program has made read-only. No link is followed."""
    from shutil import rmtree

    with suppress(RecursionError):
        rmtree(folder, ignore_errors=True)
    if folder.exists() and not folder.is_symlink():
        # `rm` has no limit on depth. It is not started with `subprocess`, which would count it as the trial's.
        opening = [
            "find",
            str(folder),
            "-type",
            "d",
            "!",
            "-perm",
            "-700",
            "-exec",
            "chmod",
            "u+rwx",
            "{}",
            ";",
        ]
        for command in (opening, ["rm", "-rf", str(folder)]):
            with suppress(OSError):
                os.waitpid(os.posix_spawnp(command[0], command, {"PATH": os.defpath}), 0)


def _close_locks() -> None:
    """Close them in a fork, which would otherwise hold them after their holder's death."""
    while _locks:
        os.close(_locks.pop())


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_close_locks)
