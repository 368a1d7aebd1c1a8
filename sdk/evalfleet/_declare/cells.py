"""Telling a scorer that an expected value was a table's cell, and so has no type of its own.

The value stays a plain `str`, so a scorer that does not ask sees text, and one that hands it on to a built-in scorer
loses nothing.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_cells: ContextVar[tuple[object, ...]] = ContextVar("evalfleet_cells", default=())


def is_cell(value: object) -> bool:
    """Tell whether this is the text of a cell that the case being scored took its `expected` from."""
    return isinstance(value, str) and value in _cells.get()


@contextmanager
def from_cells(expected: object) -> Iterator[None]:
    """Score a case whose `expected` is a cell, or a dict of several."""
    token = _cells.set(tuple(expected.values()) if isinstance(expected, Mapping) else (expected,))
    try:
        yield
    finally:
        _cells.reset(token)
