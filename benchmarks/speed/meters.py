"""The CPU and memory of every process that the benchmark has started."""

import resource
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

_SAMPLE_S = 0.25
_ROLES = {
    "runner_process.main": "runner",
    "evalfleet serve": "registry",
    "evalfleet worker": "worker",
    "evalfleet run": "run",
    "evalfleet resume": "resume",
    "evalfleet show": "show",
    "evalfleet export": "export",
    "evalfleet compare": "compare",
    "redis-server": "Redis",
    "postgres": "PostgreSQL",
}


def cpu_s(without=()):
    """User and system time so far. An ended process counts toward whoever waited for it."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    total = ended.ru_utime + ended.ru_stime
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += 0 if process in without else sum(process.cpu_times()[:4])
    return total


def machine_s():
    """How long this machine's cores have worked, and how long its host has kept them waiting to."""
    times = psutil.cpu_times()
    return times.user + times.system, times.steal


class Stopwatch:
    def __init__(self, without=()):
        self._without = without

    def __enter__(self):
        self._cpu_s, self.started_at = cpu_s(self._without), time.time()
        return self

    def __exit__(self, *_):
        self.wall_s = time.time() - self.started_at
        self.cpu_s = cpu_s(self._without) - self._cpu_s


class MemoryWatch:
    """Keeps the highest peak of each kind of process in `peaks_mb`."""

    def __enter__(self):
        self.peaks_mb = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _watch(self):
        while not self._stop.wait(_SAMPLE_S):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess, OSError, IndexError):
                    self._sample(process)

    def _sample(self, process):
        command = " ".join(process.cmdline())
        if role := next((role for mark, role in _ROLES.items() if mark in command), None):
            # PostgreSQL's shared buffers are a cache of fixed size, which fills as the tables grow.
            field = "RssAnon:" if role == "PostgreSQL" else "VmHWM:"
            self.note(role, Path(f"/proc/{process.pid}/status"), field)

    def note(self, role, status, field="VmHWM:"):
        kilobytes = int(status.read_text().split(field)[1].split()[0])
        self.peaks_mb[role] = max(self.peaks_mb.get(role, 0), kilobytes / 1024)
