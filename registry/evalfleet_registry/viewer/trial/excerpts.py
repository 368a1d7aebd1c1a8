"""Pieces of values and of lists that may be far too large for one page."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from fastapi import Query

PageNumber = Annotated[int, Query(ge=1, le=2**31 - 1)]

_WORD_END = re.compile(r"[\w.]{0,40}")


class Paged(NamedTuple):
    """One page of a list. `start` is the index of its first row, and `last` the last page's number."""

    rows: Sequence[Any]
    start: int
    total: int
    number: int
    last: int


def paged(rows: Sequence[Any], number: int, size: int) -> Paged:
    """Return one page of the rows. A number past the end gives the last."""
    last = max(1, -(-len(rows) // size))
    number = min(number, last)
    start = (number - 1) * size
    return Paged(rows[start : start + size], start, len(rows), number, last)


class Marked(NamedTuple):
    """A text, split around the part that differs from another."""

    before: str
    differing: str
    after: str


def marked(text: str, other: str, limit: int) -> Marked:
    """Return about `limit` characters of `text`, around where it first differs from `other`, in whole words."""
    start = _shared(text, other)
    start -= _word_length(text[max(0, start - 40) : start][::-1])
    end = len(text) - _shared(text[start:][::-1], other[start:][::-1])
    end += _word_length(text[end : end + 40])
    first = 0 if len(text) <= limit or start < limit // 2 else start - limit // 4
    stop = first + limit
    return Marked(
        ("…" if first else "") + text[first:start],
        text[start : min(end, stop)],
        text[end:stop] + ("…" if stop < len(text) else ""),
    )


def _shared(text: str, other: str) -> int:
    lengths = range(1, min(len(text), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not other.startswith(text[:length]))


def _word_length(text: str) -> int:
    return match.end() if (match := _WORD_END.match(text)) else 0
