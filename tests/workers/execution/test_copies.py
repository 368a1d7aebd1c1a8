"""What a scorer does to its arguments reaches no other."""

import dataclasses
import threading
from collections import defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import BaseModel

from evalfleet import Case
from evalfleet_workers.execution.copies import own_copy

Pair = namedtuple("Pair", "items")


class Model(BaseModel, frozen=True):
    items: list[int]


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    items: list


@pytest.mark.parametrize(
    ("make", "reach"),
    [
        (list, lambda value: value),
        (lambda items: {"a": [(items,)]}, lambda value: value["a"][0][0]),
        (lambda items: defaultdict(list, a=items), lambda value: value["a"]),
        (lambda items: deque([items]), lambda value: value[0]),
        (np.array, lambda value: value),
        (Pair, lambda value: value.items),
        (Frozen, lambda value: value.items),
        (lambda items: Model(items=items), lambda value: value.items),
        (lambda items: SimpleNamespace(items=items, lock=threading.Lock()), lambda value: value.items),
        (lambda items: Case("q", metadata={"a": items}), lambda value: value.metadata["a"]),
    ],
)
def test_sorting_a_copy_leaves_the_original(make, reach):
    original = make([3, 1, 2])
    copied = own_copy({"output": original})["output"]
    reach(copied).sort()
    assert type(copied) is type(original)
    assert (list(reach(original)), list(reach(copied))) == ([3, 1, 2], [1, 2, 3])


def test_what_is_more_than_data_is_shared(tmp_path):
    with (tmp_path / "log").open("w") as file:
        live = [file, object(), threading.Lock(), iter([1]), len, Model]
        copied = own_copy({"output": live})["output"]
        assert copied is not live
        assert all(one is other for one, other in zip(copied, live, strict=True))


def test_a_copy_keeps_its_shape():
    cycle = []
    cycle.append(cycle)
    own = own_copy({"input": cycle, "case": Case(cycle)})
    assert own["input"] is own["input"][0] is own["case"].input is not cycle
