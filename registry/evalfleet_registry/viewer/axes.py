"""The axes of the charts, whose sides are 100 units long."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from evalfleet_core.model.scale import Scale


class Axis(NamedTuple):
    """The values at the two ends of a side."""

    low: float
    high: float
    is_log: bool = False

    def place(self, value: float) -> float:
        """Return how far a value is from the low end."""
        low, high, at = (math.log(one) if self.is_log else one for one in (self.low, self.high, value))
        return round((at - low) / (high - low) * 100, 2) if high > low else 50

    def depth(self, value: float) -> float:
        """Return how far a value is from the top."""
        return round(100 - self.place(value), 2)


def score_axis(spans: Sequence[Sequence[float]], scale: Scale) -> Axis | None:
    """Return an axis with round ends that holds these intervals. An outside harness's may be too large for one."""
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    if not math.isfinite((abs(low) + abs(high)) * 20 / min(scale.unit, 1)):
        return None
    ticks = 20 / scale.unit
    return Axis(math.floor(low * ticks) / ticks, math.ceil(high * ticks) / ticks)
