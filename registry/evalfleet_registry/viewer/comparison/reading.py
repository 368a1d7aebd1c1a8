"""Reading a large pair's results in the background, so that no page waits for them."""

from collections.abc import Callable, Sequence

from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.reports.findings import Findings, findings, quick_findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.verdicts import noise
from evalfleet_registry.viewer.background import Reading, result_or_reading

_WAIT_S = 0.4


def findings_or_reading(
    database: Database, sides: Sides, anchor: Sequence[str]
) -> Findings | Reading[Findings]:
    """Return the pair's findings, or the reading that will give them. All who ask share one."""
    if (found := quick_findings(database, sides, anchor)) is not None and noise.is_quick(
        database, sides, found
    ):
        return noise.marked(database, sides, found)

    def read(on_case: Callable[[], None]) -> Findings:
        return noise.marked(database, sides, findings(database, sides, anchor, on_case))

    return result_or_reading(database, (sides.baseline.id, sides.candidate.id, *anchor), read, _WAIT_S)
