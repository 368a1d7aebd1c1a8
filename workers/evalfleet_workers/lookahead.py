"""When a trial's task is acknowledged, which is when Redis may hand the worker another."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

_RECENT_TASKS = 16
_SHORT_S = 1


class Lookahead:
    """Usually at its end, so that a worker takes no more tasks than it has slots and leaves the rest for idle ones.

    While tasks are short, an eighth of them are acknowledged at their start, and a slot that comes free finds its
    next task waiting. Long ones would gain little, and a task could wait out one of them while another worker idled.
    """

    def __init__(self, slots: int) -> None:
        self._spares = threading.Semaphore(slots // 8)
        self._took_s = deque([math.inf] * _RECENT_TASKS, _RECENT_TASKS)

    def run(self, task: Callable[[], None], acknowledge: Callable[[], None]) -> None:
        early = max(self._took_s.copy()) < _SHORT_S and self._spares.acquire(blocking=False)
        if early:
            acknowledge()
        started = time.monotonic()
        try:
            task()
        finally:
            self._took_s.append(time.monotonic() - started)
            (self._spares.release if early else acknowledge)()
