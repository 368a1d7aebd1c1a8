"""Ending the subprocesses that leave the runner's process group, as MCP servers and browsers do.

Each holds the reading end of a pipe whose only writer is the runner. Linux is asked to send SIGKILL to the
subprocess's group when that pipe closes, so this works however the runner dies, and never hits a reused pid.
"""

import fcntl
import functools
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def tether_subprocesses() -> None:
    if sys.platform != "linux" or not Path("/proc/self/fd").is_dir():
        return
    lifeline, _ = os.pipe()
    original: Any = subprocess.Popen.__init__

    @functools.wraps(original)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        if not (
            kwargs.get("start_new_session") or kwargs.get("preexec_fn") or kwargs.get("process_group") == 0
        ):
            return original(self, *args, **kwargs)  # type: ignore[no-any-return]
        # Opened afresh, because a duplicate would share its owner with every other subprocess's.
        tether = os.open(f"/proc/self/fd/{lifeline}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            if kwargs.get("close_fds", True):
                kwargs["pass_fds"] = (*kwargs.get("pass_fds", ()), tether)
            else:
                os.set_inheritable(tether, True)
            original(self, *args, **kwargs)
            with suppress(ProcessLookupError):
                fcntl.fcntl(tether, fcntl.F_SETOWN, -self.pid)
                fcntl.fcntl(tether, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(tether, fcntl.F_SETFL, os.O_ASYNC)
        finally:
            os.close(tether)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign]
