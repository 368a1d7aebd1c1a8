"""How many of an experiment's trials to keep sent or running, and how to split them for reading back."""

import math
from typing import NamedTuple

_MIN_MARGIN = 128
_MAX_SHARDS = 16
_MIN_SHARD_TRIALS = 100


class Room(NamedTuple):
    trials: int
    urgent: int
    """How many of them jump the queue, because the experiment has less than its share of the slots."""


def room(*, slots: int, concurrency: int | None, own: int, rivals: int, rivals_out: int) -> Room:
    """`own` and `rivals_out` count the trials sent or running, of this experiment and of `rivals` others."""
    if not slots:
        return Room(0, 0)
    if rivals:
        # The queue stays short, so that nobody's trials wait behind many of another's.
        urgent = max(0, math.ceil(slots / (rivals + 1)) + 1 - own)
        trials = max(urgent, slots + max(2, slots // 4) - own - rivals_out)
    else:
        urgent, trials = 0, slots + max(_MIN_MARGIN, slots // 2) - own
    if concurrency is not None and concurrency < slots:
        trials = min(trials, concurrency - own)
    return Room(max(0, trials), urgent)


def shards(total: int, workers: int) -> list[tuple[int, int]]:
    """Ranges of trial numbers, one for each worker up to a bound."""
    size = max(_MIN_SHARD_TRIALS, math.ceil(total / min(workers, _MAX_SHARDS)))
    return [(start, min(start + size, total)) for start in range(0, total, size)]
