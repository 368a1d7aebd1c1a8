"""How many suspects a worker runs alone at once.

Each needs a process, so only a few start at a time. Slow and stuck ones make way for more while memory allows,
because otherwise the worker's slots would fill with suspects that are waiting out each other's deadlines.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_FEW = max(4, min(16, os.cpu_count() or 1))
_MOST = 32
_MEMORY_MB = 1024
_SLOW_S = 1


@dataclass(eq=False)
class Seat:
    slow_at: float = math.inf
    memory_mb: Callable[[], float] = float

    def take(self, memory_mb: Callable[[], float]) -> None:
        """Its runner has loaded the eval."""
        self.slow_at, self.memory_mb = time.monotonic() + _SLOW_S, memory_mb


class Admission:
    def __init__(self) -> None:
        self._seats: list[Seat] = []
        self._queue = threading.Lock()
        self._left = threading.Condition()

    @contextmanager
    def seat(self) -> Iterator[Seat]:
        seat = Seat()
        with self._queue, self._left:
            while not self._has_room():
                self._left.wait(0.1)
            self._seats.append(seat)
        try:
            yield seat
        finally:
            with self._left:
                self._seats.remove(seat)
                self._left.notify()

    def _has_room(self) -> bool:
        seats, moment = self._seats, time.monotonic()
        return len(seats) < _FEW or (
            len(seats) < _MOST
            and sum(seat.slow_at > moment for seat in seats) < _FEW
            and sum(seat.memory_mb() for seat in seats) < _MEMORY_MB
        )
