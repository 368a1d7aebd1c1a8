"""Reading a large pair's results in the background, so that no page waits for them."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from weakref import WeakKeyDictionary

from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.reports.findings import Findings, findings, quick_findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.verdicts import noise

_WAIT_S = 0.4
_FINISHED_KEPT = 8
_CASES_PER_BREAK = 4


class Reading:
    """A pass over a large pair's results, in the background. It takes seconds, and no page may wait."""

    def __init__(self) -> None:
        self.cases_read = 0
        self.future: Future[Findings] = Future()

    def run(self, database: Database, sides: Sides, anchor: Sequence[str]) -> None:
        with _one_at_a_time:
            try:
                found = findings(database, sides, anchor, self._on_case)
                self.future.set_result(noise.marked(database, sides, found))
            except Exception as error:
                self.future.set_exception(error)

    def _on_case(self) -> None:
        self.cases_read += 1
        # A page gives up the GIL for every row that it fetches, and would wait 5 ms each time to get it back.
        if self.cases_read % _CASES_PER_BREAK == 0:
            time.sleep(0)


_one_at_a_time = threading.Lock()
_lock = threading.Lock()
_readings: WeakKeyDictionary[Database, dict[tuple[str, ...], Reading]] = WeakKeyDictionary()


def findings_or_reading(database: Database, sides: Sides, anchor: Sequence[str]) -> Findings | Reading:
    """Return the pair's findings, or the reading that will give them. All who ask share one."""
    if (found := quick_findings(database, sides, anchor)) is not None and noise.is_quick(
        database, sides, found
    ):
        return noise.marked(database, sides, found)
    pair = sides.baseline.id, sides.candidate.id, *anchor
    with _lock:
        readings = _readings.setdefault(database, {})
        if (reading := readings.get(pair)) is None:
            # A few stay, for a store that could not keep what they found.
            for finished in [key for key, other in readings.items() if other.future.done()][:-_FINISHED_KEPT]:
                del readings[finished]
            reading = readings[pair] = Reading()
            # Not an executor's thread, which would hold up the server's exit.
            threading.Thread(target=reading.run, args=(database, sides, anchor), daemon=True).start()
    if not wait([reading.future], _WAIT_S).done:
        return reading
    if reading.future.exception():
        with _lock:
            readings.pop(pair, None)
    return reading.future.result()
