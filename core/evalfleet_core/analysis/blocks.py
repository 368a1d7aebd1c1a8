"""Blocks grouped by destination, and the stubs that no trial called."""

from evalfleet_core.model.blocks import Block, BlockGroup, GuardSummary
from evalfleet_core.model.results import Measurements

MAX_GROUPS = 50
_TRACKED_GROUPS = 2000
_BLOCKS_IN_A_GROUP = 5


class GuardSummarizer:
    """The guard's part of a summary in the making, in bounded memory."""

    def __init__(self) -> None:
        self._groups: dict[str, BlockGroup] = {}
        self._never_called: set[str] | None = None

    def add(self, measurements: Measurements) -> None:
        if blocks := measurements.get("blocks"):
            for destination in {self._enter(block) for block in blocks} & self._groups.keys():
                self._groups[destination]["trials"] += 1
        for block in measurements.get("stray_blocks", ()):
            self._enter(block)
        # A trial that crashed or was lost does not say which stubs it called.
        if (uncalled := measurements.get("uncalled_stubs")) is not None:
            so_far = self._never_called
            self._never_called = set(uncalled) if so_far is None else so_far.intersection(uncalled)

    def summary(self) -> GuardSummary | None:
        """Return what was found, or None if that is nothing."""
        if not (self._groups or self._never_called):
            return None
        return {"blocked": self._largest(MAX_GROUPS), "stubs_never_called": sorted(self._never_called or ())}

    def _enter(self, block: Block) -> str:
        destination = block["destination"]
        if destination not in self._groups:
            # Forgetting the rarest leaves room for a common destination that starts late.
            if len(self._groups) >= _TRACKED_GROUPS:
                self._groups = {group["destination"]: group for group in self._largest(_TRACKED_GROUPS // 2)}
            self._groups[destination] = {"destination": destination, "trials": 0, "blocks": []}
        known = self._groups[destination]["blocks"]
        if len(known) < _BLOCKS_IN_A_GROUP and block not in known:
            known.append(block)
        return destination

    def _largest(self, count: int) -> list[BlockGroup]:
        return sorted(self._groups.values(), key=lambda group: -group["trials"])[:count]
