"""Noticing that a runner leaks descriptors, threads or memory, while there is still time to replace it."""

import math
import os
import resource
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MEASURE_EVERY_S = 0.02
_MAX_THREADS = 4096
_PAGE_BYTES = resource.getpagesize()


class Amounts(NamedTuple):
    """How much of each resource a process uses, or may use."""

    descriptors: float
    threads: float
    resident_bytes: float
    virtual_bytes: float


class LeakWatch:
    """A watch on this process, which is consulted as trials end."""

    def __init__(self, memory_mb: int | None) -> None:
        self._limits = _limits(memory_mb)
        self._first: Amounts | None = None
        self._measured_at = -math.inf

    def is_running_out(self) -> bool:
        if (moment := time.monotonic()) - self._measured_at < _MEASURE_EVERY_S:
            return False
        self._measured_at, used = moment, _used()
        if used.descriptors == math.inf:
            return True
        self._first = self._first or used
        return is_running_out(self._first, used, self._limits)


def is_running_out(first: Amounts, used: Amounts, limits: Amounts) -> bool:
    """Say whether half is gone of what was free as the first trial ended.

    Measuring from then keeps an agent that needs a lot, and leaks nothing, from losing runner after runner.
    """
    return any(now > (then + limit) / 2 for then, now, limit in zip(first, used, limits, strict=True))


def _used() -> Amounts:
    try:
        descriptors: float = len(os.listdir("/dev/fd"))  # noqa: PTH208
    except FileNotFoundError:
        descriptors = 0
    except OSError:  # Not even one is left to list them with.
        descriptors = math.inf
    virtual = resident = 0
    with suppress(OSError):
        virtual, resident = map(int, Path("/proc/self/statm").read_bytes().split()[:2])
    return Amounts(descriptors, threading.active_count(), resident * _PAGE_BYTES, virtual * _PAGE_BYTES)


def _limits(memory_mb: int | None) -> Amounts:
    """Return the process's own limits, or half of what it shares with its worker's other processes."""
    machine_bytes = min(os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES, _container_limit("memory.max"))
    return Amounts(
        descriptors=_own_limit(resource.RLIMIT_NOFILE),
        threads=min(_MAX_THREADS, _own_limit(resource.RLIMIT_NPROC) / 2, _container_limit("pids.max") / 2),
        resident_bytes=memory_mb << 20 if memory_mb else machine_bytes / 2,
        virtual_bytes=_own_limit(resource.RLIMIT_AS),
    )


def _own_limit(which: int) -> float:
    soft = resource.getrlimit(which)[0]
    return math.inf if soft == resource.RLIM_INFINITY else soft


def _container_limit(name: str) -> float:
    try:
        return int(Path("/sys/fs/cgroup", name).read_text())
    except (OSError, ValueError):  # Also the word `max`.
        return math.inf
