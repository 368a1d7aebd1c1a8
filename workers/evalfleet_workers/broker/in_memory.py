"""An embedded run's broker. Kombu's own polls its queues, which takes a fortieth of a core while nothing is sent."""

import threading
import time
from contextlib import suppress
from typing import Any

from kombu.transport import memory

_arrival = threading.Condition()
_arrivals = 0


class _Channel(memory.Channel):
    def basic_publish(self, *args: Any, **kwargs: Any) -> None:
        global _arrivals
        super().basic_publish(*args, **kwargs)  # type: ignore[no-untyped-call]
        with _arrival:
            _arrivals += 1
            _arrival.notify_all()


class Transport(memory.Transport):
    """A transport whose consumers sleep until a message is sent. They must have no limit on prefetching."""

    Channel = _Channel

    def drain_events(self, connection: Any, timeout: float | None = None, **_: Any) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            seen = _arrivals
            with suppress(TimeoutError):
                super().drain_events(connection, timeout=0)  # type: ignore[no-untyped-call]
                return
            with _arrival:
                left_s = None if deadline is None else deadline - time.monotonic()
                if _arrivals == seen and not _arrival.wait(left_s):
                    raise TimeoutError
