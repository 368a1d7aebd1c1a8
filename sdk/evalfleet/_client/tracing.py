"""Stamping the spans of a `run.trace()` block, and storing every one of them or saying that it could not.

A batching exporter would drop spans in a burst and could not say so. Here the code that makes them waits instead.
"""

import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.instrumentation.threading import ThreadingInstrumentor
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, Tracer, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from evalfleet._client.exporting import Outbox
from evalfleet._client.link import Link
from evalfleet_core.base.errors import InputError
from evalfleet_core.traces import attributes as attrs

_BLOCK = context.create_key("evalfleet.direct")
_UNLIKELIEST_TRACE_ID = 2**128 - 1
"""A sampler that keeps a share of all traces drops this one."""

_setup = threading.Lock()
_watched: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass
class _Block:
    recorder: "Recorder"
    stamps: dict[str, str]
    left: bool = False


_open: dict[int, _Block] = {}
"""By span id."""


class Recorder:
    def __init__(
        self,
        link: Link,
        experiment_id: str,
        manifest_digest: str | None,
        provider: trace.TracerProvider | None,
    ) -> None:
        self._provider = _watch(provider)
        self._stamps = {attrs.EXPERIMENT_ID: experiment_id}
        if manifest_digest:
            self._stamps[attrs.MANIFEST_DIGEST] = manifest_digest
        self._tracer = self._provider.get_tracer("evalfleet.direct")
        if isinstance(self._tracer, Tracer):
            self._tracer.sampler = ALWAYS_ON
        self.outbox = Outbox(link)
        self.flush = self.outbox.flush

    @contextmanager
    def recording(self, case_id: str | None) -> Iterator[str | None]:
        """Gives the id of the case's trace."""
        block = _Block(self, self._stamps | ({} if case_id is None else {attrs.CASE_ID: case_id}))
        token = context.attach(context.set_value(_BLOCK, block))
        try:
            try:
                if case_id is None:
                    self._require_every_span(trace.set_span_in_context(trace.INVALID_SPAN))
                    yield None
                else:
                    with self._root() as trace_id:
                        yield trace_id
            finally:
                context.detach(token)
                block.left = True
        except BaseException:
            self.outbox.offer()  # The caller's own error comes first. Ours is raised by the next flush.
            raise
        self.flush()

    @contextmanager
    def _root(self) -> Iterator[str]:
        apart = trace.set_span_in_context(trace.INVALID_SPAN)
        attributes = {attrs.TYPE: "task"}
        with self._tracer.start_as_current_span(attrs.ROOT, apart, attributes=attributes) as root:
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
        unfinished = [span_id for span_id, block in _open.copy().items() if block.recorder is self]
        for span_id in unfinished:
            _open.pop(span_id, None)
        if unfinished:
            message = (
                f"{len(unfinished)} spans were still open when the experiment ended, and are not stored."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)


class _Stamper(SpanProcessor):
    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        # Some libraries pass a context of their own, which holds only the parent.
        block = context.get_value(_BLOCK, parent_context) or context.get_value(_BLOCK)
        if block is None and span.parent:
            block = _open.get(span.parent.span_id)
        if isinstance(block, _Block):
            span.set_attributes(block.stamps)
            _open[span.context.span_id] = block

    def on_end(self, span: ReadableSpan) -> None:
        if block := _open.pop(span.context.span_id, None):
            block.recorder.outbox.add(span, block.stamps, at_once=block.left)


def _watch(given: trace.TracerProvider | None) -> trace.TracerProvider:
    with _setup:
        if given is None and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(TracerProvider(sampler=ALWAYS_ON))
        provider = given or trace.get_tracer_provider()
        # Another provider's spans, such as the global one's beside a private one, belong to the block too.
        for each in (provider, trace.get_tracer_provider()):
            if hasattr(each, "add_span_processor") and each not in _watched:
                each.add_span_processor(_Stamper())
                _watched.add(each)
        if provider not in _watched:
            raise InputError(
                f"Spans cannot be collected from a {type(provider).__name__}. "
                "Pass an OpenTelemetry SDK provider as tracer_provider=."
            )
        threads = ThreadingInstrumentor()
        if not threads.is_instrumented_by_opentelemetry:
            threads.instrument(skip_dep_check=True)
    return provider
