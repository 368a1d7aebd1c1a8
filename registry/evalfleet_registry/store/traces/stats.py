"""Statistics over traces: what they measure, what they group and filter by, and their totals."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from evalfleet_core.model.results import Span
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces import model_calls
from evalfleet_core.traces.model_calls import ModelCall
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.traces import facts
from evalfleet_registry.store.traces.facts import TraceFacts, number, text

_SKILL = "atlan.skill.name"
Group = tuple[str | int, ...]


class Total(Protocol):
    """A figure that values are added to, one at a time."""

    def add(self, value: Any) -> None: ...

    def value(self) -> float | None: ...


class _Sum:
    def __init__(self) -> None:
        self.sum: float = 0
        self.count = 0

    def add(self, value: float) -> None:
        self.sum += value
        self.count += 1

    def value(self) -> float | None:
        return self.sum


class _Mean(_Sum):
    def value(self) -> float | None:
        return self.sum / self.count if self.count else None


class _Distinct(set[str]):
    """The number of distinct values."""

    def value(self) -> float:
        return len(self)


class _Percentile:
    """A percentile by nearest rank. Values are counted at four significant digits, which bounds the memory."""

    def __init__(self, percent: int) -> None:
        self._percent = percent
        self._counts: Counter[float] = Counter()

    def add(self, value: float) -> None:
        self._counts[float(f"{value:.4g}")] += 1

    def value(self) -> float | None:
        rank = math.ceil(self._counts.total() * self._percent / 100)
        for value, count in sorted(self._counts.items()):
            rank -= count
            if rank <= 0:
                return value
        return None


class Measure(NamedTuple):
    """Something that a query can ask for, and how to total it."""

    unit: str
    total: Callable[[], Total]
    values: Callable[[TraceFacts, Sequence[Span]], Iterable[Any]]
    """What a trace adds to the total, given those of its spans that count. A None adds nothing."""
    of_traces: bool = False


def _of_spans(unit: str, total: Callable[[], Total], read: Callable[[Span], Any]) -> Measure:
    return Measure(unit, total, lambda _, spans: map(read, spans))


def _of_calls(unit: str, read: Callable[[ModelCall], float | None]) -> Measure:
    return Measure(unit, _Sum, lambda trace, spans: map(read, _calls(trace, spans)))


def _of_traces(unit: str, total: Callable[[], Total], read: Callable[[TraceFacts], Any]) -> Measure:
    return Measure(unit, total, lambda trace, _: [read(trace)], of_traces=True)


def _calls(trace: TraceFacts, spans: Sequence[Span]) -> Iterable[ModelCall]:
    return filter(None, (trace.calls.get(span["span_id"]) for span in spans))


def _tokens(call: ModelCall) -> int:
    return call.input_tokens + call.output_tokens


def _latency(percent: int) -> Measure:
    return _of_traces("ms", partial(_Percentile, percent), lambda t: t.duration_ns / 1e6 if t.root else None)


MEASURES: dict[str, Measure] = {
    "cost": _of_calls("usd", lambda call: call.cost_usd),
    "tokens": _of_calls("tokens", _tokens),
    "output_tokens": _of_calls("tokens", lambda call: call.output_tokens),
    "uncached_input_tokens": _of_calls(
        "tokens", lambda call: call.input_tokens - call.cached_tokens - call.cache_write_tokens
    ),
    "cached_input_tokens": _of_calls("tokens", lambda call: call.cached_tokens),
    "cache_write_tokens": _of_calls("tokens", lambda call: call.cache_write_tokens),
    "tokens_per_trace": Measure(
        "tokens", _Mean, lambda trace, spans: [sum(map(_tokens, _calls(trace, spans)))], of_traces=True
    ),
    "latency_p50": _latency(50),
    "latency_p90": _latency(90),
    "latency_p99": _latency(99),
    "traces": _of_traces("count", _Sum, lambda _: 1),
    "error_rate": _of_traces("ratio", _Mean, lambda trace: trace.status == "error"),
    "success_rate": _of_traces("ratio", _Mean, lambda trace: trace.status != "error"),
    "spans": _of_spans("count", _Sum, lambda _: 1),
    "tool_calls": _of_spans("count", _Sum, lambda span: facts.span_type(span) == "tool"),
    "skill_invocations": _of_spans("count", _Sum, lambda span: text(span, _SKILL) is not None),
    "scores": _of_spans("count", _Sum, lambda span: facts.span_type(span) == "score"),
    "score_value": _of_spans("score", _Mean, lambda span: number(span, attrs.SCORE_VALUE)),
    "sessions": _of_spans("count", _Distinct, lambda span: text(span, "session.id")),
    "active_users": _of_spans("count", _Distinct, lambda span: text(span, "user.id")),
    "active_visitors": _of_spans("count", _Distinct, lambda span: text(span, "atlan.visitor.id")),
}

Dimension = Callable[[TraceFacts, Span], str | int | None]


def _attribute(*keys: str) -> Dimension:
    return lambda _, span: text(span, *keys)


def _inherited(*keys: str) -> Dimension:
    return lambda trace, span: text(span, *keys) or (text(trace.root, *keys) if trace.root else None)


def _model(trace: TraceFacts, span: Span) -> str | None:
    call = trace.calls.get(span["span_id"])
    return call.model if call else text(span, *model_calls.MODEL)


DIMENSIONS: dict[str, Dimension] = {
    "score_name": _attribute(attrs.SCORE_NAME),
    "scorer": _attribute(attrs.SCORER_ID),
    "scorer_version": lambda _, span: facts.scorer_version(span),
    "model": _model,
    "tool": lambda _, span: facts.tool_name(span),
    "skill": _attribute(_SKILL),
    "user": _inherited("user.id"),
    "repository": _inherited("vcs.repository.name", "vcs.repository.url.full"),
    "branch": _inherited("vcs.ref.head.name"),
    "revision": _inherited("vcs.ref.head.revision"),
    # Only the experiment knows these.
    "experiment": _attribute(),
    "harness": _attribute(),
}
UNRECORDED = ("skill_version", "command", "mcp")
"""The Atlan protocol's other dimensions, for which it names no attribute."""


def experiment_dimensions(experiment: ExperimentRow) -> dict[str, str]:
    """Return the dimensions that hold for each span that does not say otherwise."""
    git: Any = (experiment.plan and experiment.plan.get("git")) or experiment.config.get("git")
    git = git if isinstance(git, dict) else {}
    known = {
        "experiment": experiment.id,
        "harness": experiment.subject_id if experiment.subject_kind == "harness" else None,
        "branch": git.get("branch"),
        "revision": git.get("commit") or git.get("sha"),
    }
    return {name: value for name, value in known.items() if isinstance(value, str)}


class Condition(NamedTuple):
    """A filter on one dimension of a span."""

    dimension: str
    values: frozenset[str] | None
    """The values that match, or None for any."""
    negated: bool


@dataclass
class Totals:
    """One query's total for each group, gathered a trace at a time.

    Conditions choose spans, and a span with no value for a dimension of `group_by` is in no group.
    A measure of whole traces counts a trace in each group where it has a span, unless a negated condition rules
    out any of its spans: `tool neq refund` means the traces that never called it.
    """

    measure: Measure
    group_by: Sequence[str]
    conditions: Sequence[Condition]
    defaults: Mapping[str, str]

    def __post_init__(self) -> None:
        self._totals: dict[Group, Total] = defaultdict(self.measure.total)

    def add(self, trace: TraceFacts, under: Group = ()) -> None:
        """Count a trace. `under` goes before the dimensions' values in the key of each group."""
        for group, spans in self._grouped(trace, self._chosen(trace)).items():
            total = self._totals[under + group]
            for value in self.measure.values(trace, spans):
                if value is not None:
                    total.add(value)

    def groups(self) -> list[Group]:
        """Return the groups that have a value."""
        return [group for group, total in self._totals.items() if total.value() is not None]

    def value(self, group: Group = ()) -> float | None:
        return self._totals.get(group, self.measure.total()).value()

    def _chosen(self, trace: TraceFacts) -> Sequence[Span]:
        spans = trace.spans
        for condition in self.conditions:
            if condition.negated and self.measure.of_traces:
                if any(self._matches(condition, trace, span) for span in trace.spans):
                    return []
            else:
                spans = [span for span in spans if self._matches(condition, trace, span) != condition.negated]
        return spans

    def _grouped(self, trace: TraceFacts, spans: Sequence[Span]) -> Mapping[Group, Sequence[Span]]:
        if not self.group_by:
            return {(): spans} if spans else {}
        groups: dict[Group, list[Span]] = defaultdict(list)
        for span in spans:
            values = tuple(filter(None, (self._read(name, trace, span) for name in self.group_by)))
            if len(values) == len(self.group_by):
                groups[values].append(span)
        return groups

    def _matches(self, condition: Condition, trace: TraceFacts, span: Span) -> bool:
        value = self._read(condition.dimension, trace, span)
        return value is not None and (condition.values is None or value in condition.values)

    def _read(self, dimension: str, trace: TraceFacts, span: Span) -> str | None:
        value = DIMENSIONS[dimension](trace, span) if dimension in DIMENSIONS else None
        return self.defaults.get(dimension) if value is None else str(value)
