"""Walking a trace's spans as a tree."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from evalfleet_core.model.results import Span


class Node(NamedTuple):
    """A span with its place in the tree."""

    span: Span
    depth: int
    is_last: bool
    """Whether it is the last of its siblings."""
    has_children: bool


def ancestors(span: Span, by_id: Mapping[str, Span]) -> Iterator[Span]:
    """Yield the spans above one, nearest first."""
    seen = {span["span_id"]}  # An outside harness's spans may form a loop.
    while (parent := span["parent_span_id"]) and parent in by_id and parent not in seen:
        seen.add(parent)
        yield (span := by_id[parent])


def depth_first(spans: Sequence[Span]) -> Iterator[Node]:
    """Yield each span once. One whose parent was dropped, or that is its own ancestor, starts a tree of its own."""
    ordered = sorted(spans, key=lambda span: span["start_ns"])
    known = {span["span_id"] for span in spans}
    children = defaultdict(list)
    for span in ordered:
        children[span["parent_span_id"]].append(span)
    seen: set[int] = set()
    for root in sorted(ordered, key=lambda span: span["parent_span_id"] in known):
        pending = [] if id(root) in seen else [(root, 0, True)]
        while pending:
            span, depth, is_last = pending.pop()
            seen.add(id(span))
            below = [child for child in children.pop(span["span_id"], []) if id(child) not in seen]
            yield Node(span, depth, is_last, bool(below))
            pending += ((child, depth + 1, not index) for index, child in enumerate(reversed(below)))
