"""The threads on which users' sync functions run."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress


class Threads:
    """As many as it takes for no work to wait on other work.

    They are daemons, because a timed-out one cannot be stopped and a standard pool would make the process wait
    for it. Only one is summoned at a time, and it summons the next before it sets to work. So a burst of quick
    work is done by one thread, and not by a crowd that contends for the GIL.
    """

    def __init__(self) -> None:
        self._work: deque[Callable[[], None]] = deque()
        self._threads: list[threading.Thread] = []
        self._summons: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._summoned = False
        self._idle = 0
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], None]) -> None:
        """Raises RuntimeError if it needs a new thread, and the system has none to give."""
        with self._lock:
            self._work.append(work)
            self._summon()

    def join(self) -> None:
        """Drop the work that has not begun, and wait for the rest."""
        with self._lock:
            self._work.clear()
        for _ in self._threads:
            self._summons.put(False)
        for thread in self._threads:
            thread.join()

    def _summon(self) -> None:
        if self._summoned or not self._work:
            return
        if self._idle:
            self._idle -= 1
        else:
            thread = threading.Thread(target=self._serve, name="evalfleet-trial", daemon=True)
            thread.start()
            self._threads.append(thread)
        self._summoned = True
        self._summons.put(True)

    def _serve(self) -> None:
        while self._summons.get():
            self._summoned = False
            while work := self._take():
                work()

    def _take(self) -> Callable[[], None] | None:
        with self._lock:
            if not self._work:
                self._idle += 1
                return None
            work = self._work.popleft()
            with suppress(RuntimeError):  # The rest waits for a thread that there already is.
                self._summon()
            return work
