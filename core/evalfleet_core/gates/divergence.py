"""Where two trials of a case part ways."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, Literal, TypedDict

Kind = Literal["tool", "arguments", "missing", "extra", "result"]


class Divergence(TypedDict):
    index: int
    """Of the tool call, from 0."""
    kind: Kind
    """`missing` and `extra` are said of the candidate. `result` means that all calls were the same."""
    baseline: Any
    candidate: Any
    first_changed_result: int | None
    """The first call that both made alike and that was answered differently: often the cause."""


def divergence(baseline: Sequence[Any], candidate: Sequence[Any]) -> Divergence | None:
    """The first tool call that differs, or None if both made the same calls and got the same answers.

    A changed answer alone ranks below any changed call, since answers often hold a time or a fresh id.
    """
    answered: int | None = None

    def at(index: int, kind: Kind) -> Divergence:
        return {
            "index": index,
            "kind": kind,
            "baseline": baseline[index] if index < len(baseline) else None,
            "candidate": candidate[index] if index < len(candidate) else None,
            "first_changed_result": answered,
        }

    for index, (before, after) in enumerate(zip_longest(baseline, candidate)):
        if before is None or after is None:
            return at(index, "extra" if before is None else "missing")
        if not (isinstance(before, Mapping) and isinstance(after, Mapping)):
            break  # The mark of a list that was cut short. What followed is unknown.
        if before.get("name") != after.get("name"):
            return at(index, "tool")
        if before.get("args") != after.get("args"):
            return at(index, "arguments")
        if answered is None and any(before.get(key) != after.get(key) for key in ("result", "error")):
            answered = index
    return None if answered is None else at(answered, "result")
