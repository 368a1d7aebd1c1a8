"""Pocock's boundary: one threshold for every look, at which all the looks together err at a given rate."""

import math
from functools import lru_cache
from itertools import pairwise
from statistics import NormalDist

_NORMAL = NormalDist()
_POINTS = 60
_FAR_Z = 5.0


@lru_cache(maxsize=256)
def critical_z(rate: float, looks: tuple[int, ...]) -> float:
    """Return the z that pure noise exceeds with probability `rate`, in any of the looks at these sample sizes."""
    # It lies between the threshold of one look and Bonferroni's.
    low, high = -_NORMAL.inv_cdf(rate), -_NORMAL.inv_cdf(rate / len(looks))
    while high - low > 0.002:
        middle = (low + high) / 2
        low, high = (middle, high) if _crossing(middle, looks) > rate else (low, middle)
    return high


def tail(z: float) -> float:
    """Return the chance that a standard normal exceeds `z`."""
    return math.erfc(z / math.sqrt(2)) / 2


def _crossing(z: float, looks: tuple[int, ...]) -> float:
    """Return the chance of exceeding `z` at some look, by carrying the density of the paths that have not yet."""
    width = (z + _FAR_Z) / _POINTS
    grid = [z - width * (index + 0.5) for index in range(_POINTS)]
    crossed, masses = tail(z), [_NORMAL.pdf(point) * width for point in grid]
    for before, after in pairwise(looks):
        kept, spread = math.sqrt(before / after), math.sqrt(1 - before / after)
        paths = [(mass, kept * point) for mass, point in zip(masses, grid, strict=True)]
        crossed += sum(mass * tail((z - mean) / spread) for mass, mean in paths)
        move = NormalDist(0, spread).pdf
        masses = [width * sum(mass * move(point - mean) for mass, mean in paths) for point in grid]
    return crossed
