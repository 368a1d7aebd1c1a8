"""How long one call of an agent or a scorer has waited for permits."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import cast

CONTEXT_KEY = "evalfleet.waits"
"""The clock travels in the OpenTelemetry context, as the trial does."""


class WaitClock:
    """Runs while any `with` block on it is open, so concurrent waits count once.

    It is made on the thread of the loop that trials share. `on_change` hears when it starts and stops.
    """

    def __init__(self, on_change: Callable[[bool], None] | None) -> None:
        self.loop_thread = threading.get_ident()
        self.pid = os.getpid()
        self._on_change = on_change
        self._lock = threading.Lock()
        self._waiters = 0
        self._since = self._total_s = 0.0

    def __enter__(self) -> None:
        with self._lock:
            self._waiters += 1
            if self._waiters == 1:
                self._since = time.monotonic()
                self._tell(True)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._waiters -= 1
            if not self._waiters:
                self._total_s += time.monotonic() - self._since
                self._tell(False)

    def waited_s(self) -> float:
        if not self._since:
            return 0
        with self._lock:
            return self._total_s + (time.monotonic() - self._since if self._waiters else 0)

    def close(self) -> None:
        """The call is over, and nobody hears of what it left waiting."""
        with self._lock:
            if self._waiters:
                self._tell(False)
            self._on_change = None

    def _tell(self, waiting: bool) -> None:
        if self._on_change:
            self._on_change(waiting)


def current() -> WaitClock | None:
    get_value = getattr(sys.modules.get("opentelemetry.context"), "get_value", None)
    clock = cast(WaitClock | None, get_value(CONTEXT_KEY)) if get_value else None
    # In a forked child the clock is read by nobody, and its lock may have been held at the fork.
    return clock if clock and clock.pid == os.getpid() else None
