"""The order of a run that may stop early: its cases shuffled, and every case once before any is repeated."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from random import Random

from evalfleet_core.model.experiments import Plan


class Order:
    """Which trial has which place. A trial's number stays `position * trials + trial`, as in any run."""

    def __init__(self, cases: int, trials: int, seed: int) -> None:
        self._cases, self._trials = cases, trials
        self.positions = _shuffled(cases, seed)
        """The cases' positions in their file, in the order of each round."""

    @classmethod
    def of(cls, plan: Plan, total: int) -> "Order":
        return cls(total // plan["trials"], plan["trials"], plan["gates"].get("order_seed", 0))

    def numbers(self, places: range) -> list[int]:
        """Return the numbers of the trials at these places."""
        return [self.positions[place % self._cases] * self._trials + place // self._cases for place in places]

    def among_first(self, count: int, numbers: range) -> set[int]:
        """Return those of the `numbers` that are among the first `count` trials."""
        rounds, rest = divmod(count, self._cases)
        lowest, highest = numbers.start // self._trials, numbers.stop // self._trials
        ahead = {position for position in self.positions[:rest] if lowest <= position <= highest}
        return {n for n in numbers if n % self._trials < rounds + (n // self._trials in ahead)}


@lru_cache(maxsize=16)
def _shuffled(cases: int, seed: int) -> Sequence[int]:
    # Of Python's generator, only `random()` is promised to give the same numbers in every version.
    draw, positions = Random(seed).random, array("i", range(cases))
    for last in range(cases - 1, 0, -1):
        other = int(draw() * (last + 1))
        positions[last], positions[other] = positions[other], positions[last]
    return positions
