"""Stamping the spans of a `run.trace()` block, and storing every one of them or saying that it could not.

A batching exporter would drop spans in a burst and could not say so. Here the code that makes them waits instead.
"""

import os
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.instrumentation.utils import suppress_instrumentation
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from evalfleet._client.link import Link
from evalfleet._runtime.collector import SINK_KEY, always_sampled, collect_spans, sinks_by_parent
from evalfleet._runtime.patches import patches
from evalfleet_core.base.batches import batched
from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.values import redact
from evalfleet_core.secrets.known import hide_variables
from evalfleet_core.traces import attributes as attrs

_BATCH_SPANS = 1000
_BATCH_BYTES = 4_000_000
_REST_S = 60
"""The time after an outage in which the traced code does not wait for the registry again at each span."""
_UNLIKELIEST_TRACE_ID = 2**128 - 1
"""A sampler that keeps a share of all traces drops this one."""

_setup = threading.Lock()


class _Outbox:
    """A queue that keeps each span until the registry has answered for it."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.RLock()
        self._waiting: list[tuple[ReadableSpan, Mapping[str, str]]] = []
        self._lost: Counter[str] = Counter()
        self._rest_until = 0.0

    def add(self, span: ReadableSpan, stamps: Mapping[str, str], *, at_once: bool) -> None:
        """Queue a span. This never raises, since it is called as the user's span ends."""
        self._waiting.append((span, stamps))
        if at_once or len(self._waiting) >= _BATCH_SPANS:
            self.offer()

    def offer(self) -> None:
        """Send what waits, if the registry is there. What goes wrong is for the next `flush` to raise."""
        if time.monotonic() >= self._rest_until:
            try:
                self._drain()
            except RegistryError:
                self._rest_until = time.monotonic() + _REST_S

    def flush(self) -> None:
        """Return once every span so far is stored. Spans that were refused raise an error, once."""
        self._drain()
        with self._lock:
            lost, self._lost, self._rest_until = self._lost, Counter(), 0
        if lost:
            raise RegistryError(
                f"{lost.total():,} spans were not stored. {' '.join(lost)}", 200, "spans_rejected"
            )

    def _drain(self) -> None:
        with self._lock, suppress_instrumentation():
            while self._waiting:
                hide_variables(os.environ)  # The traced code may have set one.
                spans = (_sendable(span, stamps) for span, stamps in self._waiting.copy())
                # Protobuf messages that are joined end to end read as one.
                encoded = (encode_spans([span]).SerializeToString() for span in spans)
                for batch in batched(encoded, len, _BATCH_BYTES, _BATCH_SPANS):
                    self._send(batch)
                    del self._waiting[: len(batch)]

    def _send(self, batch: list[bytes]) -> None:
        try:
            response = self._link.registry.request(
                "POST", "/otel/v1/traces", b"".join(batch), content_type="application/x-protobuf"
            )
        except RegistryError as error:
            if error.status not in (400, 413):
                raise
            self._lost[str(error)] += len(batch)
            return
        answer = ExportTraceServiceResponse.FromString(response.content).partial_success
        if answer.rejected_spans:
            self._lost[answer.error_message] += answer.rejected_spans


class _Block(SpanProcessor):
    """The sink of one `run.trace()` block, which stamps its spans and sends them."""

    def __init__(self, outbox: _Outbox, stamps: dict[str, str]) -> None:
        self.outbox = outbox
        self.stamps = stamps
        self.exited = False

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        span.set_attributes(self.stamps)
        sinks_by_parent[span.context.span_id] = self

    def on_end(self, span: ReadableSpan) -> None:
        if sinks_by_parent.pop(span.context.span_id, None):
            self.outbox.add(span, self.stamps, at_once=self.exited)


class Recorder:
    """The tracing of one outside harness's experiment, from its first block until it ends."""

    def __init__(
        self,
        link: Link,
        experiment_id: str,
        manifest_digest: str | None,
        provider: trace.TracerProvider | None,
    ) -> None:
        self._provider = _usable(provider)
        self._stamps = {attrs.EXPERIMENT_ID: experiment_id}
        if manifest_digest:
            self._stamps[attrs.MANIFEST_DIGEST] = manifest_digest
        self._tracer = always_sampled(self._provider.get_tracer("evalfleet.direct"))  # Stored with each root.
        self._outbox = _Outbox(link)
        self.flush = self._outbox.flush
        self._release_patches = patches.retain()
        collect_spans()

    @contextmanager
    def recording(self, case_id: str | None) -> Iterator[str | None]:
        """Record a block's spans, and yield the id of the case's trace."""
        block = _Block(self._outbox, self._stamps | ({} if case_id is None else {attrs.CASE_ID: case_id}))
        token = context.attach(context.set_value(SINK_KEY, block))
        try:
            try:
                with self._root(case_id) as trace_id:
                    yield trace_id
            finally:
                context.detach(token)
                block.exited = True
        except BaseException:
            self._outbox.offer()  # The caller's own error comes first. Ours is raised by the next flush.
            raise
        self.flush()

    @contextmanager
    def _root(self, case_id: str | None) -> Iterator[str | None]:
        apart = trace.set_span_in_context(trace.INVALID_SPAN)
        if case_id is None:
            self._require_every_span(apart)
            yield None
            return
        with self._tracer.start_as_current_span(attrs.ROOT, apart, attributes={attrs.TYPE: "task"}) as root:
            if not root.is_recording():
                raise InputError("The tracer provider records no spans. Is OTEL_SDK_DISABLED set?")
            self._require_every_span(context.get_current())
            yield f"{root.get_span_context().trace_id:032x}"
            root.set_status(trace.StatusCode.OK)

    def _require_every_span(self, parent: Context) -> None:
        sampler = getattr(self._provider, "sampler", ALWAYS_ON)
        if not sampler.should_sample(parent, _UNLIKELIEST_TRACE_ID, attrs.AGENT).decision.is_recording():
            raise InputError(
                f"The tracer provider's sampler, {sampler.get_description()}, would drop some of the experiment's "
                "spans. Use one that keeps all, or a parent-based one with run.trace(case)."
            )

    def close(self) -> None:
        self._release_patches()
        blocks = {
            span_id: sink for span_id, sink in sinks_by_parent.copy().items() if isinstance(sink, _Block)
        }
        unfinished = [span_id for span_id, block in blocks.items() if block.outbox is self._outbox]
        for span_id in unfinished:
            sinks_by_parent.pop(span_id, None)
        if unfinished:
            message = (
                f"{len(unfinished)} spans were still open when the experiment ended, and are not stored."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)


def _usable(given: trace.TracerProvider | None) -> trace.TracerProvider:
    """Return the given provider, or else the global one, which is set if there is none."""
    with _setup:
        if given is None and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(TracerProvider(sampler=ALWAYS_ON))
    provider = given or trace.get_tracer_provider()
    if not hasattr(provider, "add_span_processor"):
        raise InputError(
            f"Spans cannot be collected from a {type(provider).__name__}. "
            "Pass an OpenTelemetry SDK provider as tracer_provider=."
        )
    return provider


def _sendable(span: ReadableSpan, stamps: Mapping[str, str]) -> ReadableSpan:
    """Copy a span with any stamps that it has dropped, and with no secret, nor a surrogate that protobuf refuses."""
    description = span.status.description
    return ReadableSpan(
        _text(span.name),
        span.context,
        span.parent,
        Resource(_plain(span.resource.attributes), span.resource.schema_url),
        _plain({**(span.attributes or {}), **stamps}),
        [Event(_text(event.name), _plain(event.attributes or {}), event.timestamp) for event in span.events],
        span.links,
        span.kind,
        status=trace.Status(span.status.status_code, description and _text(description)),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _plain(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {_text(key): _value(value) for key, value in attributes.items()}


def _value(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_value(item) for item in value]
    if isinstance(value, Mapping):
        return _plain(value)
    if isinstance(value, bytes):
        return redact(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    if isinstance(value, str) or (isinstance(value, int) and value.bit_length() > 63):
        return _text(value)
    return value


def _text(text: object) -> str:
    return redact(str(text)).encode(errors="backslashreplace").decode()
