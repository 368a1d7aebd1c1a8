"""Work that can take longer than a page may. It goes on in a thread, and all who ask for it share that one."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from evalfleet_registry.store.db.database import Database

T = TypeVar("T")

_FINISHED_KEPT = 8
_CASES_PER_BREAK = 4

Work = Callable[[Callable[[], None]], T]
"""It is given a function to call for each case that it reads."""


class Reading(Generic[T]):
    """A pass over many results."""

    def __init__(self) -> None:
        self.cases_read = 0
        self.future: Future[T] = Future()

    def run(self, work: Work[T]) -> None:
        with _one_at_a_time:
            try:
                self.future.set_result(work(self._on_case))
            except Exception as error:
                self.future.set_exception(error)

    def _on_case(self) -> None:
        self.cases_read += 1
        # A page gives up the GIL for every row that it fetches, and would wait 5 ms each time to get it back.
        if self.cases_read % _CASES_PER_BREAK == 0:
            time.sleep(0)


_one_at_a_time = threading.Lock()
_lock = threading.Lock()
_readings: WeakKeyDictionary[Database, dict[Hashable, Reading[Any]]] = WeakKeyDictionary()


def result_or_reading(database: Database, key: Hashable, work: Work[T], wait_s: float) -> T | Reading[T]:
    """Return the work's result if it comes soon, or else the reading that will give it. `key` names the work."""
    with _lock:
        readings = _readings.setdefault(database, {})
        if (reading := readings.get(key)) is None:
            # A few stay, for a store that could not keep what they found.
            for finished in [own for own, other in readings.items() if other.future.done()][:-_FINISHED_KEPT]:
                del readings[finished]
            reading = readings[key] = Reading()
            # Not an executor's thread, which would hold up the server's exit.
            threading.Thread(target=reading.run, args=(work,), daemon=True).start()
    if not wait([reading.future], wait_s).done:
        return reading
    if reading.future.exception():
        with _lock:
            readings.pop(key, None)
    result: T = reading.future.result()
    return result
