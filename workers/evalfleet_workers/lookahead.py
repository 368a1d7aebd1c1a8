"""When a trial's task is acknowledged, which is when Redis may hand the worker another."""

import threading
import time
from collections import deque
from collections.abc import Callable

_BRISK_TASKS = 16
_BRISK_S = 0.25


class Lookahead:
    """Usually at its end, so that a worker takes no more tasks than it has slots and leaves the rest for idle ones.

    While tasks end in quick succession, an eighth of them are acknowledged at their start. A slot that comes free
    then finds its next task waiting, and that task has not waited long.
    """

    def __init__(self, slots: int) -> None:
        self._spares = threading.Semaphore(slots // 8)
        self._ended_at: deque[float] = deque([-float("inf")] * _BRISK_TASKS, _BRISK_TASKS)

    def run(self, task: Callable[[], None], acknowledge: Callable[[], None]) -> None:
        early = time.monotonic() - self._ended_at[0] < _BRISK_S and self._spares.acquire(blocking=False)
        if early:
            acknowledge()
        try:
            task()
        finally:
            self._ended_at.append(time.monotonic())
            (self._spares.release if early else acknowledge)()
