import asyncio
import dataclasses
import datetime
import decimal
import enum
import json
import uuid
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalfleet import scorers
from evalfleet_core.base import values
from evalfleet_core.base.values import clip, describe_error, hide, storable, to_json, user_traceback


class Colour(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int
    seen: set


class Order(pydantic.BaseModel):
    day: datetime.date


class Unprintable(Exception):
    def __repr__(self):
        raise RuntimeError

    __str__ = __repr__


plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(plain, st.integers(50, 400))
def test_plain_data_is_kept_exactly_if_it_fits_and_visibly_cut_if_not(value, limit):
    stored = storable(value, limit)
    if len(to_json(value)) <= limit:
        assert stored == (value, True, False)
    else:
        assert (stored.exact, stored.truncated) == (False, True)
        assert "[truncated" in to_json(stored.value)
        assert len(to_json(stored.value)) <= limit


def test_odd_values_are_converted_and_marked_inexact():
    loop = [1]
    loop.append(loop)
    for value, expected in [
        (np.float64(0.5), 0.5),
        (np.int32(3), 3),
        (np.bool_(True), True),
        (np.array(2), 2),
        (np.array([[1.0, np.nan]]), [[1.0, "NaN"]]),
        (np.longdouble(1.5), "1.5"),
        (datetime.datetime(2026, 1, 2, 3, 4), "2026-01-02T03:04:00"),
        ({"b", "a"}, ["a", "b"]),
        ((1, 2), [1, 2]),
        (b"a\xff", "a\\xff"),
        (decimal.Decimal("1.10"), "1.10"),
        (Colour.RED, "red"),
        (uuid.UUID(int=0), "00000000-0000-0000-0000-000000000000"),
        (Path("a/b"), "a/b"),
        (Point(1, {2}), {"x": 1, "seen": [2]}),
        (Order(day="2026-01-02"), {"day": "2026-01-02"}),
        (Unprintable(), "Unprintable: <unprintable message>"),
        (type("Bad", (), {"__repr__": Unprintable.__repr__})(), "<unprintable Bad>"),
        (loop, [1, "[circular reference]"]),
        (float("-inf"), "-Infinity"),
        ({1: "a", "1": "b", (2, None): "c"}, {"1": "a", "1 (1)": "b", "[2,null]": "c"}),
        (10**5000, hex(10**5000)),
    ]:
        stored = storable(value, 10_000)
        assert stored == (expected, False, False)
        assert type(stored.value) is type(expected)


def test_opaque_objects_are_described_and_iterators_left_unread():
    numbers = iter([1])
    assert all(text.startswith("<") for text in storable([object(), numbers, MagicMock()], 1000).value)
    assert list(numbers) == [1]


def test_awkward_text_and_long_integers_survive_and_the_copy_is_deep():
    value = {"texts": ["a\ud835b", "a\x00b", "\\u0000"], "n": 9007199254740993}
    stored = storable(value, 1000)
    assert stored.exact and to_json(stored.value).isascii() and json.loads(to_json(stored.value)) == value
    value["texts"].clear()
    assert len(stored.value["texts"]) == 3


def test_a_large_value_keeps_its_structure_and_says_what_was_cut():
    stored = storable({"page": "x" * 20_000_000, "rows": list(range(100_000)), "answer": "42"}, 10_000)
    page, rows, answer = stored.value.values()
    assert 8000 < len(to_json(stored.value)) <= 10_000
    assert page.endswith(f"...[truncated {20_000_000 - page.count('x')} characters]")
    assert rows[-1] == f"...[truncated {100_001 - len(rows)} items]"
    assert answer == "42"


@pytest.mark.parametrize("branches", [1, 2])
def test_deep_and_exponential_values_are_cut(branches):
    value = []
    for _ in range(5000):
        value = [value] * branches
    stored = storable(value, 5000)
    assert stored.truncated and len(to_json(stored.value)) <= 5000


def test_secrets_go_before_truncation_can_split_them(monkeypatch):
    monkeypatch.setattr(values, "_secrets", ())
    hide(["sk-1234", "sk-12345678", "", "dact"])
    assert storable({"sk-1234": [b"sk-12345678"]}, 100) == ({"[redacted]": ["[redacted]"]}, False, False)
    assert not any("sk-" in clip("sk-12345678" * 20, limit) for limit in range(30, 70))
    assert clip(describe_error(KeyError("sk-1234")), 100) == "KeyError: '[redacted]'"


def test_errors_are_short_and_tracebacks_hold_only_the_users_frames():
    async def agent():
        try:
            scorers.tool_choice(None, {"tools": 7})
        except ValueError as error:
            raise ExceptionGroup("boom", [error]) from error

    with pytest.raises(ExceptionGroup) as caught:
        asyncio.run(agent())
    files = [line for line in user_traceback(caught.value).splitlines() if 'File "' in line]
    assert len(files) >= 3 and all(__file__ in line for line in files)
    assert describe_error(ValueError("boom")) == "ValueError: boom"
    assert len(describe_error(ValueError("x" * 9999))) <= 2000
