"""Leaving word of which trial is executing, where the worker can read it after a crash or during a stall."""

import asyncio
import contextvars
import mmap
import os
from typing import Any

from evalfleet_workers.runners.channel import MARKER_BYTES

executing: contextvars.ContextVar[bytes] = contextvars.ContextVar("executing")


def keep_marker(fd: int) -> None:
    """Exact for async code and for `os._exit`. A crash on a thread may name the wrong trial, at no harm."""
    marker = mmap.mmap(fd, MARKER_BYTES)
    run_callback, real_exit, pid = asyncio.Handle._run, os._exit, os.getpid()

    def marked_callback(handle: Any) -> None:
        if trace_id := handle._context.get(executing):
            marker[:] = trace_id
        run_callback(handle)

    def marked_exit(status: int) -> None:
        if os.getpid() == pid and (trace_id := executing.get(None)):
            marker[:] = trace_id
        real_exit(status)

    asyncio.Handle._run = marked_callback  # type: ignore[method-assign, assignment]
    os._exit = marked_exit  # type: ignore[assignment]
