"""One query's totals, gathered a trace at a time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evalfleet_core.model.results import Span
from evalfleet_registry.store.traces.facts import TraceFacts
from evalfleet_registry.store.traces.measures import DIMENSIONS, Measure, Total

Group = tuple[str | int, ...]


class Condition(NamedTuple):
    dimension: str
    values: frozenset[str] | None
    """None for any value."""
    negated: bool


class Totals:
    """Conditions choose spans, and a span with no value for a dimension of `group_by` is in no group.

    A measure of whole traces counts a trace in each group where it has a span, unless a negated condition rules
    out any of its spans: `tool neq refund` means the traces that never called it.
    """

    def __init__(
        self,
        measure: Measure,
        group_by: Sequence[str],
        conditions: Sequence[Condition],
        defaults: Mapping[str, str],
    ) -> None:
        self._measure = measure
        self._group_by = group_by
        self._conditions = conditions
        self._defaults = defaults
        self._totals: dict[Group, Total] = defaultdict(measure.total)

    def add(self, trace: TraceFacts, under: Group = ()) -> None:
        """`under` goes before the dimensions' values in the key of each group."""
        for group, spans in self._grouped(trace, self._chosen(trace)).items():
            total = self._totals[under + group]
            for value in self._measure.values(trace, spans):
                if value is not None:
                    total.add(value)

    def groups(self) -> list[Group]:
        return list(self._totals)

    def value(self, group: Group = ()) -> float | None:
        return self._totals.get(group, self._measure.total()).value()

    def _chosen(self, trace: TraceFacts) -> Sequence[Span]:
        spans = trace.spans
        for condition in self._conditions:
            if condition.negated and self._measure.of_traces:
                if any(self._matches(condition, trace, span) for span in trace.spans):
                    return []
            else:
                spans = [span for span in spans if self._matches(condition, trace, span) != condition.negated]
        return spans

    def _grouped(self, trace: TraceFacts, spans: Sequence[Span]) -> Mapping[Group, Sequence[Span]]:
        if not self._group_by:
            return {(): spans} if spans else {}
        groups: dict[Group, list[Span]] = defaultdict(list)
        for span in spans:
            values = tuple(filter(None, (self._read(name, trace, span) for name in self._group_by)))
            if len(values) == len(self._group_by):
                groups[values].append(span)
        return groups

    def _matches(self, condition: Condition, trace: TraceFacts, span: Span) -> bool:
        value = self._read(condition.dimension, trace, span)
        return value is not None and (condition.values is None or value in condition.values)

    def _read(self, dimension: str, trace: TraceFacts, span: Span) -> str | None:
        value = DIMENSIONS[dimension](trace, span) if dimension in DIMENSIONS else None
        return self._defaults.get(dimension) if value is None else str(value)
