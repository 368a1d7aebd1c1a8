"""A trial's model calls so far, kept apart from its trace so that one counts even if its span is dropped.

A call that passed the boundary counts as the boundary saw it. Others' spans, and `record_usage`, count only for
the calls that it did not see.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from evalfleet._boundary.metering.calls import Received, Sent
from evalfleet._declare.budget import Prices
from evalfleet_core.model.results import Span
from evalfleet_core.traces.model_calls import (
    COST_USD,
    MODEL,
    READ,
    REPEATS,
    SCOPE,
    UNSENT,
    ModelCall,
    model_call,
    model_calls,
)
from evalfleet_workers.tracing.prices import cost_usd, counts_in, listed_cost_usd

_NOT_ENDED_NS = 2**63
_READ = frozenset(READ)


@dataclass(eq=False)
class Seen:
    """A call that the boundary saw."""

    sent: Sent
    span: Span
    call: ModelCall
    above: set[int]
    """The spans that it was made within."""
    told_by: set[str] = field(default_factory=set)
    """The scopes whose spans have repeated it."""

    def is_named(self, model: str | None) -> bool:
        """Say whether this may be its model, to whose name a library may add a provider, and a provider a date."""
        names = filter(None, (self.sent.model, self.call.model))
        return model is None or any(name in model or model in name for name in names)


class Ledger:
    """The calls, by their spans."""

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._parents: dict[int, int] = {}
        self._seen: list[Seen] = []
        self._told: dict[int, Span] = {}
        self._unended: set[int] = set()
        # Upper bounds, which count a call once for each of its spans until `recount` makes them exact.
        self.llm_calls = self.tokens = 0
        self.cost_usd = 0.0

    def note_parent(self, span_id: int, parent_id: int) -> None:
        self._parents[span_id] = parent_id

    def see(self, sent: Sent, facts: dict[str, Any], parent_id: int) -> Seen:
        """Note a call that is about to pass the boundary. Its span has no id until it is sure to be sent."""
        # Another's span that is open may be for this call. If not, it counts again when it ends.
        while self._unended:
            self._told.pop(self._unended.pop(), None)
        span = _span("", sent.start_ns, None, False, facts)
        seen = Seen(sent, span, _unanswered(facts[MODEL[-1]], sent.api), {parent_id, *self._above(parent_id)})
        self._seen.append(seen)
        self.llm_calls += 1
        return seen

    def settle(self, seen: Seen, facts: Mapping[str, Any], received: Received) -> None:
        """Note how a call has ended."""
        if not received.was_taken:
            self.withdraw(seen)
            return
        attributes = {**seen.span["attributes"], **facts}
        times_ns = seen.sent.start_ns, received.end_ns
        seen.span = _span(seen.span["span_id"], *times_ns, bool(received.error), attributes)
        seen.call = _call_of(seen.span)
        self._add(seen.call)

    def tell(self, source: ReadableSpan) -> dict[str, Any] | None:
        """Note another's span as it starts, and again as it ends.

        If it tells of a call, return the attributes that it gains in the stored trace.
        """
        span_id, gained = source.context.span_id, {SCOPE: scope_of(source)}
        failed, attributes = source.status.status_code is StatusCode.ERROR, source.attributes or {}
        read = {key: attributes[key] for key in _READ.intersection(attributes)} | gained
        span = _span(f"{span_id:016x}", source.start_time or 0, source.end_time, failed, read)
        if (call := model_call(span)) is None:
            return None
        (self._unended.discard if source.end_time else self._unended.add)(span_id)
        repeated = self._repeated_by(span, call) if source.end_time else []
        if call.failed and not (repeated or call.reported) and "server.address" in attributes:
            self._told.pop(span_id, None)
            return {UNSENT: True}
        cost = cost_usd(call, self._prices, listed=not repeated)
        if cost is None and call.reported and repeated and not repeated[-1].call.reported:
            cost = listed_cost_usd(counts_in(call), repeated[-1].sent, repeated[-1].call.model, {})
        found: dict[str, Any] = {COST_USD[0]: cost, REPEATS: " ".join(s.span["span_id"] for s in repeated)}
        gained |= {name: value for name, value in found.items() if value not in (None, "")}
        span["attributes"] |= gained
        self.llm_calls += span_id not in self._told
        self._add(call._replace(cost_usd=cost))
        self._told[span_id] = span
        return gained

    def withdraw(self, refused: Seen | int) -> None:
        """Forget a call that was not made."""
        if isinstance(refused, Seen):
            self._seen.remove(refused)
        else:
            self._told.pop(refused, None)

    def recount(self) -> None:
        calls = self.calls()
        self.llm_calls = len(calls)
        self.tokens = sum(call.input_tokens + call.output_tokens for call in calls)
        self.cost_usd = sum(call.cost_usd or 0 for call in calls)

    def calls(self) -> list[ModelCall]:
        if not self._told:  # The usual case, which is asked about for every report.
            return [
                seen.call._replace(duration_s=0) if seen.span["end_ns"] == _NOT_ENDED_NS else seen.call
                for seen in self._seen
            ]
        for span_id, span in self._told.items():
            above = next((each for each in self._above(span_id) if each in self._told), None)
            span["parent_span_id"] = f"{above:016x}" if above else None
        spans = {span["span_id"]: span for span in (*(s.span for s in self._seen), *self._told.values())}
        return [
            call._replace(duration_s=0) if spans[call.span_id]["end_ns"] == _NOT_ENDED_NS else call
            for call in model_calls(spans.values())
        ]

    def _add(self, call: ModelCall) -> None:
        self.tokens += call.input_tokens + call.output_tokens
        self.cost_usd += call.cost_usd or 0

    def _above(self, span_id: int) -> Iterator[int]:
        while span_id := self._parents.get(span_id, 0):
            yield span_id

    def _repeated_by(self, span: Span, told: ModelCall) -> list[Seen]:
        """Return the calls that the boundary saw, and that another's span tells of too."""
        span_id, scope = int(span["span_id"], 16), span["attributes"][SCOPE]
        # A span that reports tokens may be for the model that was fallen back on.
        possible = [seen for seen in self._seen if not (seen.call.failed and told.reported)]
        if not (found := [seen for seen in possible if span_id in seen.above]):
            during = [s for s in possible if span["start_ns"] <= s.sent.start_ns <= span["end_ns"]]
            alike = [seen for seen in during if seen.is_named(told.model) or _agree(told, [seen]) == 2]
            best = max(alike, key=lambda s: (scope not in s.told_by, _agree(told, [s])), default=None)
            found = [best] if best else _reported_later(told, [s for s in possible if scope not in s.told_by])
        for seen in found:
            seen.told_by.add(scope)
        return found


def _reported_later(told: ModelCall, earlier: list[Seen]) -> list[Seen]:
    """Return the calls that a report made afterwards is of, as `record_usage` makes one: one call, or a total."""
    named = [seen for seen in earlier if seen.is_named(told.model)]
    for calls in (*([seen] for seen in reversed(earlier)), named, earlier):
        if _agree(told, calls) == 2:
            return calls
    # A reporter may leave out cached or reasoning tokens, or have counted where the provider did not.
    for calls in (*([seen] for seen in reversed(named)), named):
        if calls and told.reported and (_agree(told, calls) or not calls[0].call.reported):
            return calls
    return []


def _agree(told: ModelCall, calls: list[Seen]) -> int:
    """Return 2 if the input and the output tokens are both those of these calls, 1 if one is, and otherwise 0."""
    seen = sum(each.call.input_tokens for each in calls), sum(each.call.output_tokens for each in calls)
    pairs = list(zip((told.input_tokens, told.output_tokens), seen, strict=True))
    if any(seen) and all(ours == theirs for ours, theirs in pairs):
        return 2
    return int(any(ours == theirs != 0 for ours, theirs in pairs))


def _span(span_id: str, start_ns: int, end_ns: int | None, failed: bool, attributes: dict[str, Any]) -> Span:
    return {
        "span_id": span_id,
        "parent_span_id": None,
        "name": "",
        "start_ns": start_ns,
        "end_ns": end_ns or _NOT_ENDED_NS,
        "status": "error" if failed else "ok",
        "attributes": attributes,
    }


@lru_cache(maxsize=256)
def _unanswered(model: str, provider: str) -> ModelCall:
    return ModelCall(
        span_id="",
        model=model,
        provider=provider,
        input_tokens=0,
        output_tokens=0,
        cached_tokens=0,
        cache_write_tokens=0,
        cost_usd=None,
        reported=False,
        failed=False,
        duration_s=0,
    )


def _call_of(span: Span) -> ModelCall:
    call = model_call(span)
    assert call, "the boundary's spans name their operation"
    return call


def scope_of(span: ReadableSpan) -> str:
    return span.instrumentation_scope.name if span.instrumentation_scope else ""
