"""A score's scale: which way is better, and what its values lie between."""

import math
from typing import Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict

Better = Literal["higher", "lower"]

MAX_SCORE = 1e100
"""No score is further from 0, so that sums of squares stay finite."""


class ScaleKeys(TypedDict):
    """A scale as a document holds it. The usual one, from 0 up to 1, has neither key."""

    better: NotRequired[Better]
    range: NotRequired[list[float | None]]
    """The lowest and the highest value, with None for an open end."""


class Scale(NamedTuple):
    """Which way a score is better, and its bounds, of which an open one is infinite."""

    better: Better = "higher"
    low: float = 0.0
    high: float = 1.0

    @classmethod
    def of(cls, keys: ScaleKeys) -> "Scale":
        low, high = keys.get("range", (0.0, 1.0))
        return cls(
            keys.get("better", "higher"),
            -math.inf if low is None else float(low),
            math.inf if high is None else float(high),
        )

    def document(self) -> ScaleKeys:
        keys: ScaleKeys = {} if self.better == "higher" else {"better": self.better}
        if (self.low, self.high) != (0, 1):
            keys["range"] = [_finite(self.low), _finite(self.high)]
        return keys

    @property
    def sign(self) -> int:
        """What turns a change in the score into a gain: 1 or -1."""
        return 1 if self.better == "higher" else -1

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def unit(self) -> float:
        """The size of a whole change: the width, or 1 on an open scale."""
        return self.width if math.isfinite(self.width) else 1.0

    @property
    def best(self) -> float | None:
        """The value of a trial that passes, unless that end is open."""
        return _finite(self.high if self.better == "higher" else self.low)

    @property
    def worst(self) -> float | None:
        """What a trial that the agent failed counts as, unless that end is open."""
        return _finite(self.low if self.better == "higher" else self.high)

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def falls_short(self, value: float) -> bool:
        """Say whether a value is worse than the best. None is, where that end is open."""
        return self.best is not None and self.sign * value < self.sign * self.best

    @property
    def interval(self) -> str:
        """The bounds as mathematics writes them, such as `[0, 1]` or `[0, inf)`."""
        opening, closing = "(" if math.isinf(self.low) else "[", ")" if math.isinf(self.high) else "]"
        return f"{opening}{self.low:g}, {self.high:g}{closing}"


USUAL_SCALE = Scale()


def _finite(bound: float) -> float | None:
    return bound if math.isfinite(bound) else None
