"""Grouping items into batches of a bounded size."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def batched(
    items: Iterable[Item], size_of: Callable[[Item], int], max_bytes: int, max_items: float = math.inf
) -> Iterator[list[Item]]:
    """Consecutive items, in lists within both limits. An item over `max_bytes` comes alone.

    It reads at most one item past a list. If `items` raises, what it gave until then is yielded first.
    """
    batch: list[Item] = []
    room = max_bytes
    try:
        for item in items:
            size = size_of(item)
            if batch and (size > room or len(batch) >= max_items):
                yield batch
                batch, room = [], max_bytes
            batch.append(item)
            room -= size
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch
