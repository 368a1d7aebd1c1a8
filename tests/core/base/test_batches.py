import itertools
import random

import pytest

from evalfleet_core.base.batches import batched


@pytest.mark.parametrize("seed", range(20))
def test_batches_keep_the_order_and_are_as_full_as_the_limits_allow(seed):
    chance = random.Random(seed)
    items = ["x" * chance.randint(0, 15) for _ in range(chance.randint(0, 60))]
    batches = list(batched(items, len, 10, 4))

    assert [item for batch in batches for item in batch] == items
    assert all(len(batch) == 1 or (len(batch) <= 4 and len("".join(batch)) <= 10) for batch in batches)
    for batch, following in itertools.pairwise(batches):
        assert len(batch) == 4 or len("".join([*batch, following[0]])) > 10


def test_what_came_before_an_error_is_not_lost():
    def items():
        yield from "abc"
        raise ValueError("no more")

    batches = batched(items(), len, 2)
    assert [next(batches), next(batches)] == [["a", "b"], ["c"]]
    with pytest.raises(ValueError, match="no more"):
        next(batches)
