"""A trace with one span for each call, though a framework and evalfleet may each have described it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from evalfleet_core.model.results import Span
from evalfleet_core.traces import attributes as names
from evalfleet_core.traces.model_calls import (
    BOUNDARY_SCOPE,
    OPENINFERENCE_KIND,
    OPERATION,
    REPEATS,
    SCOPE,
    ModelCall,
    is_model_span,
    model_calls,
)
from evalfleet_core.traces.tree import ancestors

_MAX_AT_ONCE = 200


class Folded(NamedTuple):
    """A trace's spans, less those that only repeat another. Their children have moved up."""

    spans: list[Span]
    calls: dict[str, ModelCall]
    """The model calls as they are counted, by span id."""
    repeats: dict[str, list[Span]]
    """The spans that were taken out, by the id of each span that they repeat."""


def is_tool(span: Span) -> bool:
    attributes = span["attributes"]
    return (
        attributes.get(names.TYPE) == "tool"
        or attributes.get(OPERATION) == "execute_tool"
        or attributes.get(OPENINFERENCE_KIND) == "TOOL"
    )


def tool_name(span: Span) -> str:
    attributes = span["attributes"]
    return str(attributes.get(names.TOOL_NAME) or attributes.get("tool.name") or span["name"])


def folded(spans: Sequence[Span]) -> Folded:
    by_id = {span["span_id"]: span for span in sorted(spans, key=lambda span: span["start_ns"])}
    calls = {call.span_id: call for call in model_calls(by_id.values())}
    parents = {span_id: span["parent_span_id"] for span_id, span in by_id.items()}
    repeats, gone = defaultdict(list), set()
    for repeat, originals in (*_of_model_calls(by_id, calls), *_of_tool_calls(by_id)):
        gone.add(repeat["span_id"])
        around = {span["span_id"] for span in ancestors(repeat, by_id)}
        for original in originals:
            repeats[original["span_id"]].append(repeat)
            # A framework that works by callbacks knows the step that made the call, and we do not.
            is_beside = original["parent_span_id"] in around and original["span_id"] not in around
            if is_beside and _began_during(original, repeat):
                parents[original["span_id"]] = repeat["parent_span_id"]

    def placed(span: Span) -> Span:
        parent, passed = parents[span["span_id"]], set()
        while parent in gone and parent not in passed:
            passed.add(parent)
            parent = parents[parent]
        return span if parent == span["parent_span_id"] else {**span, "parent_span_id": parent}

    kept = [placed(span) for span_id, span in by_id.items() if span_id not in gone]
    return Folded(kept, {key: call for key, call in calls.items() if key not in gone}, dict(repeats))


def _of_model_calls(
    by_id: Mapping[str, Span], counted: Mapping[str, ModelCall]
) -> Iterator[tuple[Span, list[Span]]]:
    """Yield each span that describes model calls again, with the spans that count for them."""
    models = [span for span in by_id.values() if is_model_span(span["attributes"])]
    # A span that never ended was not matched with the boundary's when it was stored.
    originals = _Timeline([span for span in models if _is_ours(span) or _is_counted(span, counted)])
    for span in models:
        if _is_ours(span) or _is_counted(span, counted):
            continue
        named = str(span["attributes"].get(REPEATS, "")).split()
        found = [by_id[span_id] for span_id in named if span_id in by_id and _is_ours(by_id[span_id])]
        if found := found or originals.twins_of(span, by_id):
            yield span, found


def _of_tool_calls(by_id: Mapping[str, Span]) -> Iterator[tuple[Span, list[Span]]]:
    """Yield each span of a framework's for a tool call that has a span of ours, with that one."""
    ours: dict[str, list[Span]] = defaultdict(list)
    theirs: list[Span] = []
    for span in filter(is_tool, by_id.values()):
        (ours[tool_name(span)] if names.STUBBED in span["attributes"] else theirs).append(span)
    timelines = {name: _Timeline(spans) for name, spans in ours.items()}
    taken: set[tuple[object, str]] = set()
    for span in theirs:
        scope, timeline = str(span["attributes"].get(SCOPE)), timelines.get(tool_name(span))
        near = timeline.near(span, by_id) if timeline else []
        if twin := next((one for one in near if (scope, one["span_id"]) not in taken), None):
            taken.add((scope, twin["span_id"]))
            yield span, [twin]


class _Timeline:
    """Spans in the order of their starts."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._starts = [span["start_ns"] for span in spans]

    def near(self, span: Span, by_id: Mapping[str, Span]) -> list[Span]:
        """Return those beneath the span, or else above it, or else those that ran at the same time."""
        first, last = bisect_left(self._starts, span["start_ns"]), bisect_right(self._starts, span["end_ns"])
        during = self._spans[first : min(last, first + _MAX_AT_ONCE)]
        before = reversed(self._spans[max(0, first - _MAX_AT_ONCE) : first])
        around = [one for one in before if one["end_ns"] >= span["end_ns"]]
        return (
            [one for one in during if one["parent_span_id"] == span["span_id"]]
            or [one for one in around if any(one is above for above in ancestors(span, by_id))]
            or [*during, *around]
        )

    def twins_of(self, span: Span, by_id: Mapping[str, Span]) -> list[Span]:
        """Return the span's own children, or else the nearest of those that another library made."""
        near = self.near(span, by_id)
        if children := [one for one in near if one["parent_span_id"] == span["span_id"]]:
            return children
        scope = span["attributes"].get(SCOPE)
        return [
            one
            for one in near
            if one["attributes"].get(SCOPE) != scope
            or one["span_id"] == span["parent_span_id"]
            or any(above is span for above in ancestors(one, by_id))
        ][:1]


def _is_ours(span: Span) -> bool:
    return bool(span["attributes"].get(SCOPE) == BOUNDARY_SCOPE)


def _is_counted(span: Span, counted: Mapping[str, ModelCall]) -> bool:
    return span["span_id"] in counted and names.UNFINISHED not in span["attributes"]


def _began_during(span: Span, other: Span) -> bool:
    return other["start_ns"] <= span["start_ns"] <= other["end_ns"]
