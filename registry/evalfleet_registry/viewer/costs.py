"""What a run spent itself, apart from the cost of the results that it took from its source."""

from typing import NamedTuple

from evalfleet_core.base.figures import cost, usd
from evalfleet_core.gates.thresholds import metered_costs, total_cost_usd
from evalfleet_registry.store.experiments.rows import ExperimentRow


class Cost(NamedTuple):
    """A run's own bill: the agent's, the scorers' and the roles' calls, and superseded attempts."""

    new_usd: float
    is_whole: bool
    """Whether every call has a known price."""
    carried_usd: float | None
    """None where the first release stored a retry or a rescore. `new_usd` then includes it."""

    @property
    def words(self) -> str:
        return cost({"cost_usd": self.new_usd if self.is_whole else None, "known_cost_usd": self.new_usd})

    @property
    def note(self) -> str:
        """What follows the `words`, if anything was carried over."""
        if self.carried_usd is None:
            return "with what was carried over"
        return f"and {usd(self.carried_usd)} carried over" if self.carried_usd else ""


def of(row: ExperimentRow) -> Cost | None:
    """Return the cost from what the row holds, or None if nothing was metered."""
    billed_usd, is_whole = row.tally.get("cost_usd", 0), not row.tally.get("unpriced")
    if row.summary and metered_costs(row.summary):
        total_usd = total_cost_usd(row.summary)
        billed_usd, is_whole = billed_usd if total_usd is None else total_usd, total_usd is not None
    elif is_whole and not billed_usd:
        return None
    carried_usd = row.tally.get("carried_usd", None if "source" in (row.plan or {}) else 0)
    return Cost(max(0, round(billed_usd - (carried_usd or 0), 9)), is_whole, carried_usd)
