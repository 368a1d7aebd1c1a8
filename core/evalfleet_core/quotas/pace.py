"""The rate at which a provider takes requests, or tokens: cut at a refusal, and raised while there is none."""

import math
from dataclasses import dataclass

from evalfleet_core.quotas.exchange import NEVER

_LEAST_PER_S = 1 / 60
_CUT = 0.94
_LASTING_S, _LASTING_REQUESTS = 1.5, 6
_LAG = 1.25
"""The allowance for accepted requests that their processes have not told of yet."""
_SEARCH_GAIN = 0.5
"""While searching, the rate grows by e to this power each second."""


@dataclass
class Pace:
    """A rate, in a unit of which each request costs some amount."""

    per_s: float
    searching: bool = False
    """Whether it is still rising fast, from a guess that nothing supports."""
    booked_until: float = NEVER
    granted: int = 0
    """The requests since the cut."""
    busy_s: float = 0
    """The time that they took up."""

    def cut(self, accepted_per_s: float | None) -> None:
        """Slow down a little. If the last cut did not last, go most of the way to what the provider takes."""
        per_s = self.per_s * _CUT
        if self.searching or self.busy_s < _LASTING_S or self.granted < _LASTING_REQUESTS:
            per_s *= _CUT
            per_s = per_s if accepted_per_s is None else min(per_s, accepted_per_s * _LAG)
        self.restart(per_s, searching=False)

    def restart(self, per_s: float, searching: bool) -> None:
        self.per_s = max(_LEAST_PER_S, per_s)
        self.searching, self.granted, self.busy_s = searching, 0, 0

    def book(self, at: float, amount: float, had_to_wait: bool) -> None:
        """Take up the time that a request costs. Only a rate that holds requests back has earned a rise."""
        cost_s = amount / self.per_s
        self.booked_until = max(self.booked_until, at) + cost_s
        self.granted += 1
        if had_to_wait:
            self.busy_s += cost_s
            self.per_s *= math.exp(self._gain(cost_s))

    def _gain(self, cost_s: float) -> float:
        if self.searching:
            return min(0.5, _SEARCH_GAIN * cost_s)
        # It quickens with the time since the cut, to follow a quota that has grown. The bound for each request
        # keeps refusals rare where the quota is small.
        by_time = cost_s * min(0.2, 0.01 * (1 + (self.busy_s / 10) ** 2))
        by_count = min(0.05, 0.001 * (1 + (self.granted / 30) ** 2))
        return min(by_time, by_count)
