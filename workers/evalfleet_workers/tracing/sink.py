"""Collecting each trial's spans, to be committed with its result.

A batching exporter would drop spans in a burst and could not say so, so there is none.
"""

import os
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from evalfleet._runtime import collector
from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.values import clip, storable, to_json
from evalfleet_core.model.results import Span
from evalfleet_core.secrets.headers import without_credentials
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.model_calls import SCOPE
from evalfleet_workers.job import EncodedSpans
from evalfleet_workers.tracing.kept_spans import MAX_SPANS, KeptSpans, Listener
from evalfleet_workers.tracing.meter import METER_KEY, Meter
from evalfleet_workers.tracing.tool_spans import stored_parent

MAX_ATTRIBUTES_BYTES = 8_000_000
MAX_EVENTS_BYTES = 1_000_000
_BATCH_SPANS = 64
_BATCH_CHARS = 2_000_000
"""Ended spans are encoded in batches. One at a time, between the agent's own work, they cost nearly twice as much."""

_Describe = Callable[[], Span]

_STATUS: Mapping[trace.StatusCode, Any] = {code: code.name.lower() for code in trace.StatusCode}
_OUR_ATTRIBUTES = ({attrs.TYPE: "task"}, {attrs.TYPE: "function"})
"""What a step's span has unless its code added more, and so needs no redacting."""

step_tracer = collector.own_provider().get_tracer("evalfleet")
"""The tracer of the agent's and the scorers' own spans, which are kept past any limit."""
tool_tracer = collector.own_provider().get_tracer("evalfleet.tools")

# A forked child's spans reach nobody, and a sink's lock may have been held at the fork.
os.register_at_fork(after_in_child=collector.sinks_by_trace.clear)


def start_tracing() -> None:
    """Have the spans that a trial makes with any tracer reach its sink."""
    collector.replace_idle_tracers()
    collector.collect_spans()


class SpanSink(SpanProcessor):
    """The sink of one try's spans. It meters them all, and keeps those that are in the trial's trace."""

    def __init__(self, trace_id: str, stamps: dict[str, Any]) -> None:
        self.dropped = 0
        self.on_span: Listener | None = None
        """It hears of each span as it starts, too."""
        self._kept = KeptSpans()
        self.trace_id = int(trace_id, 16)
        self._stamps = stamps
        self._lock = threading.RLock()
        self._open: dict[int, _Describe] = {}
        self._steps: set[int] = set()
        self._meters: dict[int, Meter] = {}
        self._ended: list[tuple[_Describe, Mapping[str, Any]]] = []
        self._ended_chars = 0
        collector.sinks_by_trace[self.trace_id] = self

    def close(self) -> None:
        del collector.sinks_by_trace[self.trace_id]
        with self._lock:
            self._open.clear()

    def under_root(self, root_span_id: str) -> Context:
        """Return a fresh context whose spans come here, as children of the trial's root."""
        sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
        root = trace.NonRecordingSpan(trace.SpanContext(self.trace_id, int(root_span_id, 16), False, sampled))
        return trace.set_span_in_context(root, Context({collector.SINK_KEY: self}))

    def add(self, span: Span) -> None:
        """Add a span that has no code running under it."""
        span["attributes"] |= self._stamps
        self._kept.add_own(span)

    def add_entries(self, entries: EncodedSpans) -> None:
        """Add pool entries that no span refers to."""
        self._kept.add_entries(entries)

    def take(self) -> EncodedSpans:
        """Return the spans so far. Those still open are marked unfinished, and their ends are ignored."""
        with self._lock:
            for span_id in list(self._open):
                self.finish(span_id)
            self._encode_ended()
            return self._kept.take()

    def on_start(self, span: ReadableSpan, parent_context: Context | None = None) -> None:
        if not (is_step := _is_step(span)):
            meter, trial = context.get_value(METER_KEY), current_trial()
            if isinstance(meter, Meter) and trial and trial.is_here():
                meter.started(span, trial)
                self._meters[span.context.span_id] = meter
        if span.context.trace_id == self.trace_id:
            parent_id = stored_parent(span.parent.span_id) if span.parent else None
            self.begin(span.context.span_id, partial(describe, span, parent_id), is_step=is_step)

    def on_end(self, span: ReadableSpan) -> None:
        meter = self._meters.pop(span.context.span_id, None)
        extra = meter.ended(span) if meter else {}
        if span.context.trace_id == self.trace_id:
            chars = sum(len(value) for value in (span.attributes or {}).values() if isinstance(value, str))
            self.finish(span.context.span_id, chars, extra)

    def begin(self, span_id: int, describe: _Describe, *, is_step: bool = False) -> None:
        """Note a span that is starting. `describe` gives its body, as it stands when it is called."""
        if collector.sinks_by_trace.get(self.trace_id) is not self:
            return
        with self._lock:
            if is_step:
                self._steps.add(span_id)
            elif len(self._open) >= MAX_SPANS:
                self.dropped += 1
                return
            self._open[span_id] = describe
            if self.on_span:
                body = self._stamped(describe, {})
                self.on_span(body["span_id"], to_json(body))

    def finish(self, span_id: int, chars: int = 0, extra: Mapping[str, Any] = {}) -> None:
        """Keep a span that has begun. It holds about so many characters until it is encoded."""
        with self._lock:
            if (describe := self._open.pop(span_id, None)) is None:
                return
            if span_id not in self._steps:
                self._ended.append((describe, extra))
                self._ended_chars += chars
                if self.on_span or len(self._ended) >= _BATCH_SPANS or self._ended_chars >= _BATCH_CHARS:
                    self._encode_ended()
                return
            self._encode_ended()
            encoded = self._kept.add_own(body := self._stamped(describe, extra))
            if self.on_span:
                self.on_span(*encoded)
            if body["name"] == attrs.AGENT:
                self._kept.settle()

    def _encode_ended(self) -> None:
        ended, self._ended, self._ended_chars = self._ended, [], 0
        for describe, extra in ended:
            self.dropped += self._kept.add(self._stamped(describe, extra), self.on_span)

    def _stamped(self, describe: _Describe, extra: Mapping[str, Any]) -> Span:
        body = describe()
        body["attributes"].update(extra, **self._stamps)
        return body


def describe(span: ReadableSpan, parent_id: int | None) -> Span:
    """Return a span as it is stored: redacted, and within the limit."""
    attributes = dict(span.attributes or {})
    if attributes not in _OUR_ATTRIBUTES:
        attributes = storable(without_credentials(attributes), MAX_ATTRIBUTES_BYTES).value
    if span.end_time is None:
        attributes[attrs.UNFINISHED] = True
    if (scope := span.instrumentation_scope) and scope.name.partition(".")[0] != "evalfleet":
        attributes[SCOPE] = clip(str(scope.name), 500)
        if scope.version:
            attributes[attrs.SCOPE_VERSION] = clip(str(scope.version), 500)
    status = span.status
    body: Span = {
        "span_id": f"{span.context.span_id:016x}",
        "parent_span_id": f"{parent_id:016x}" if parent_id else None,
        "name": clip(str(span.name), 500),
        "start_ns": span.start_time or 0,
        "end_ns": span.end_time or time.time_ns(),
        "status": _STATUS[status.status_code],
        "attributes": attributes,
    }
    if isinstance(span.kind, trace.SpanKind) and span.kind is not trace.SpanKind.INTERNAL:
        body["kind"] = span.kind.name.lower()
    if status.description:
        body["status_message"] = clip(status.description, 2000)
    if events := span.events:
        listed = [
            {"name": e.name, "time_ns": e.timestamp, "attributes": dict(e.attributes or {})} for e in events
        ]
        body["events"] = storable(listed, MAX_EVENTS_BYTES).value
    if linked := [link.context for link in span.links]:
        body["links"] = [
            {"trace_id": f"{to.trace_id:032x}", "span_id": f"{to.span_id:016x}"} for to in linked
        ]
    return body


def _is_step(span: ReadableSpan) -> bool:
    return span.instrumentation_scope is not None and span.instrumentation_scope.name == "evalfleet"
