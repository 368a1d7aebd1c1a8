"""What a sandbox is asked to do. Another kind, such as a container, is one more class with these two methods."""

import os
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from evalfleet._boundary.children import landlock, programs
from evalfleet._boundary.children.launching import without_the_hook
from evalfleet._boundary.gateway.server import on_loopback
from evalfleet._boundary.request import Address
from evalfleet._programs.program import Program
from evalfleet_core.base.settings import FLEET_VARIABLES


class Job(NamedTuple):
    """One run of a program."""

    program: Program
    folder: Path
    variables: Callable[[dict[str, str], str], dict[str, str]]
    """It gives the program's environment, from the sandbox's own and the gateway's URL in there."""
    addresses: list[Address]
    """Those that are to be within reach of a program that knows nothing of proxies."""


class Started(NamedTuple):
    process: "subprocess.Popen[bytes]"
    """It has three pipes, and leads a process group whose end is the end of all that the program started."""
    listeners: dict[socket.socket, Address | None]
    """Where the program's connections arrive, for the gateway."""


class Sandbox(Protocol):
    def check(self) -> None:
        """Raise `CannotRun` if this machine lacks what it takes."""

    def start(self, job: Job) -> Started:
        """Start the program, on a thread that will wait for its end."""


def spawn(argv: list[str], env: dict[str, str], folder: Path, *fds: int) -> "subprocess.Popen[bytes]":
    pipe = subprocess.PIPE
    return subprocess.Popen(
        argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=folder, pass_fds=fds, start_new_session=True
    )


class NoSandbox:
    """`sandbox=False`: the program has the user's files, and is held to the guard as any other program is."""

    def check(self) -> None:
        pass

    def start(self, job: Job) -> Started:
        argv = [job.program.executable(), *job.program.argv[1:]]
        bundle, listener = programs.authorities_file(), on_loopback()
        url = f"http://127.0.0.1:{(port := listener.getsockname()[1])}"
        own = {
            name: value for name, value in without_the_hook(os.environ).items() if name not in FLEET_VARIABLES
        }
        env = job.variables(own | {"PWD": str(job.folder)}, url) | programs.proxy_variables(url, bundle)
        try:
            process = landlock.held_to(
                programs.open_ports(port), lambda: spawn(argv, env, job.folder), lambda child: child.pid
            )
        except BaseException:
            listener.close()
            raise
        return Started(process, {listener: None})
