"""A child process for users' code. It dies with its parent, however that dies, and so do its own children."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from evalfleet._runtime import guard
from evalfleet._world import folders
from evalfleet_core.base.settings import FLEET_VARIABLES

# Its input ends when the parent does. A thread in the child could not act while the child's code held the GIL.
_REAPER = 'read _; kill -s KILL -- "-$0"'


def guarded_python(
    folder: folders.HostFolder, module: str, *arguments: str
) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment that run a module for users' code, with this folder for its trials."""
    environment = {name: value for name, value in os.environ.items() if name not in FLEET_VARIABLES}
    environment |= {guard.VARIABLE: "1", folders.VARIABLE: str(folder.path)}
    return [sys.executable, "-P", "-u", "-m", module, *arguments], environment


class Child:
    """A Python module that runs in a session of its own, guarded, and without the fleet's variables."""

    def __init__(
        self, module: str, *arguments: str, output: int, pass_fds: Sequence[int] = (), cwd: Path | None = None
    ):
        self._folder = folders.HostFolder()
        command, environment = guarded_python(self._folder, module, *arguments)
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=pass_fds,
            cwd=cwd,
            env=environment,
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            start_new_session=True,
        )

    def kill(self) -> None:
        if self._process.returncode is None:
            self._kill_group()

    def wait(self) -> int:
        """Wait for the process, end whatever it started, remove its trials' folders, and give its return code."""
        code = self._process.wait()
        self._kill_group()
        self._reaper.kill()
        self._reaper.communicate()
        self._folder.clear()
        return code

    def peak_memory_mb(self) -> float:
        """Return its peak resident memory, or 0 where there is no /proc to tell."""
        with suppress(OSError, IndexError):
            return int(Path(f"/proc/{self.pid}/status").read_bytes().split(b"VmHWM:")[1].split()[0]) / 1024
        return 0

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
