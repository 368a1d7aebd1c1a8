"""Collecting each trial's spans, to be committed with its result.

A batching exporter would drop spans in a burst and could not say so, so there is none.
"""

# Imported before any provider is made. In a forked child a provider starts a thread pool, which hangs unless
# this module's own fork handler has run first.
import concurrent.futures.thread  # noqa: F401
import functools
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.instrumentation.threading import ThreadingInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.values import clip, storable, to_json
from evalfleet_core.model.results import Span
from evalfleet_core.traces import attributes as attrs
from evalfleet_workers.execution.own_spans import AnySpan, OwnSpan, OwnTracer
from evalfleet_workers.job import EncodedSpans
from evalfleet_workers.tracing import meter, providers

MAX_SPANS = 10_000
MAX_TRACE_BYTES = 16_000_000
MAX_SPAN_BYTES = 1_000_000

_STATUS: Mapping[trace.StatusCode, Any] = {code: code.name.lower() for code in trace.StatusCode}

_recordings: "dict[int, Recording]" = {}
# A forked child's spans reach nobody, and a recording's lock may have been held at the fork.
os.register_at_fork(after_in_child=_recordings.clear)


class Recording:
    """One attempt's spans. `on_span` hears of each when it starts and again when it ends."""

    def __init__(
        self, trace_id: str, stamps: dict[str, Any], on_span: Callable[[str, str], None] | None
    ) -> None:
        self.dropped = 0
        self._key = int(trace_id, 16)
        self._stamps = stamps
        self._on_span = on_span
        self._lock = threading.RLock()
        self._open: dict[int, AnySpan] = {}
        self._ended: EncodedSpans = []
        self._count = 0
        self._bytes = 0
        _recordings[self._key] = self

    def close(self) -> None:
        del _recordings[self._key]

    def add(self, span: Span) -> None:
        """Add a span that has no code running under it."""
        span["attributes"] |= self._stamps
        self._ended.append((span["span_id"], to_json(span)))

    def take(self) -> EncodedSpans:
        """The spans so far. Those still open are marked unfinished, and their ends are ignored."""
        with self._lock:
            for span in list(self._open.values()):
                self.ended(span)
            taken, self._ended = self._ended, []
        return taken

    def started(self, span: AnySpan) -> None:
        with self._lock:
            if (self._count >= MAX_SPANS or self._bytes >= MAX_TRACE_BYTES) and not _is_frame(span):
                self.dropped += 1
                return
            self._count += 1
            self._open[span.context.span_id] = span
            if self._on_span:
                self._on_span(*self._encode(span))

    def ended(self, span: AnySpan, extra: Mapping[str, Any] | None = None) -> None:
        with self._lock:
            if self._open.pop(span.context.span_id, None) is None:
                return
            if self._bytes >= MAX_TRACE_BYTES and not _is_frame(span):
                self.dropped += 1
                return
            encoded = self._encode(span, extra)
            self._bytes += len(encoded[1])
            self._ended.append(encoded)
            if self._on_span:
                self._on_span(*encoded)

    def _encode(self, span: AnySpan, extra: Mapping[str, Any] | None = None) -> tuple[str, str]:
        body = describe(span)
        body["attributes"].update(extra or {}, **self._stamps)
        return body["span_id"], to_json(body)


def describe(span: AnySpan) -> Span:
    """A span as it is stored: redacted, and within the limit."""
    attributes = dict(span.attributes or {})
    if not (type(span) is OwnSpan and _is_frame(span) and not span.gained_attributes):
        attributes = storable(attributes, MAX_SPAN_BYTES).value
    if span.end_time is None:
        attributes[attrs.UNFINISHED] = True
    status = span.status
    body: Span = {
        "span_id": f"{span.context.span_id:016x}",
        "parent_span_id": f"{span.parent.span_id:016x}" if span.parent else None,
        "name": clip(str(span.name), 500),
        "start_ns": span.start_time or 0,
        "end_ns": span.end_time or time.time_ns(),
        "status": _STATUS[status.status_code],
        "attributes": attributes,
    }
    if status.description:
        body["status_message"] = clip(status.description, 2000)
    if events := span.events:
        listed = [
            {"name": e.name, "time_ns": e.timestamp, "attributes": dict(e.attributes or {})} for e in events
        ]
        body["events"] = storable(listed, MAX_SPAN_BYTES).value
    if links := span.links:
        body["links"] = [link_to(link.context) for link in links]
    return body


def link_to(context: trace.SpanContext) -> dict[str, str]:
    return {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}


def under_root(trace_id: str, root_span_id: str) -> Context:
    """A fresh context whose spans are children of the trial's root."""
    root = trace.SpanContext(
        int(trace_id, 16), int(root_span_id, 16), False, trace.TraceFlags(trace.TraceFlags.SAMPLED)
    )
    return trace.set_span_in_context(trace.NonRecordingSpan(root), Context())


class _Collector(SpanProcessor):
    def on_start(self, span: AnySpan, parent_context: Context | None = None) -> None:
        if not _is_frame(span) and (trial := current_trial()):
            meter.span_started(span, trial)
        if recording := _recordings.get(span.context.trace_id):
            recording.started(span)

    def on_end(self, span: AnySpan) -> None:
        extra = None if _is_frame(span) else meter.span_ended(span)
        if recording := _recordings.get(span.context.trace_id):
            recording.ended(span, extra)


_collector = _Collector()
frames = OwnTracer("evalfleet", _collector.on_start, _collector.on_end)
"""For the agent's and the scorers' own spans, which are kept past any limit."""
tools = OwnTracer("evalfleet.tools", _collector.on_start, _collector.on_end)


@functools.cache
def provider() -> TracerProvider:
    """Start collecting in this process the spans that the agent makes with any tracer."""
    own = providers.collect(_collector)
    threads = ThreadingInstrumentor()
    if not threads.is_instrumented_by_opentelemetry:
        threads.instrument(skip_dep_check=True)
    return own


def _is_frame(span: AnySpan) -> bool:
    return span.instrumentation_scope is frames.scope
