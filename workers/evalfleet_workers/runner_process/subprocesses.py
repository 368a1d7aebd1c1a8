"""Ending the subprocesses that leave the runner's process group, as MCP servers and browsers do.

Each holds the reading end of a pipe whose only writer is the runner. Linux is asked to send SIGKILL to the
subprocess's group when that pipe closes, so this works however the runner dies, and never hits a reused pid.
"""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from evalfleet._runtime.patches import patches


def end_subprocesses_with_runner() -> None:
    if sys.platform != "linux" or not Path("/proc/self/fd").is_dir():
        return
    pipe, _ = os.pipe()

    def start(original: Callable[..., None], self: Any, /, *args: Any, **kwargs: Any) -> None:
        if not (
            kwargs.get("start_new_session") or kwargs.get("preexec_fn") or kwargs.get("process_group") == 0
        ):
            return original(self, *args, **kwargs)
        # Opened afresh, because a duplicate would share its owner with every other subprocess's.
        reader = os.open(f"/proc/self/fd/{pipe}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            if kwargs.get("close_fds", True):
                kwargs["pass_fds"] = (*kwargs.get("pass_fds", ()), reader)
            else:
                os.set_inheritable(reader, True)
            original(self, *args, **kwargs)
            with suppress(ProcessLookupError):
                fcntl.fcntl(reader, fcntl.F_SETOWN, -self.pid)
                fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
        finally:
            os.close(reader)

    patches.wrap(subprocess.Popen, "__init__", start)
