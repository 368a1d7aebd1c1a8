"""The spans that evalfleet itself opens around an agent, a tool or a scorer.

They are exported nowhere, so they do without the SDK's sampling, limits and processors, which cost more than
the rest of a short trial. Code under one can still use it as its current span.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry import context, trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags
from opentelemetry.util.types import Attributes

from evalfleet_core.base.ids import random_bits

MAX_ATTRIBUTES = 10_000
"""Some instrumentors give each message several attributes, which would push out the model's name."""
_MAX_EVENTS = _MAX_LINKS = 128


class OwnSpan(trace.Span):
    """Reads like the SDK's `ReadableSpan`. It can be a parent before it is started."""

    kind = trace.SpanKind.INTERNAL
    status = Status()
    start_time: int | None = None
    end_time: int | None = None
    events: tuple[sdk.Event, ...] = ()
    links: tuple[Link, ...] = ()
    gained_attributes = False

    def __init__(self, tracer: "OwnTracer", name: str, attributes: Attributes) -> None:
        above = trace.get_current_span().get_span_context()
        self.name = name
        self.attributes: dict[str, Any] = dict(attributes or {})
        self.instrumentation_scope = tracer.scope
        self.parent = above if above.is_valid else None
        flags = above.trace_flags
        self.context = SpanContext(
            above.trace_id or random_bits(128),
            random_bits(64),
            False,
            flags if flags.sampled else TraceFlags(flags | TraceFlags.SAMPLED),
            above.trace_state,
        )
        self._tracer = tracer

    def start(self, start_time: int | None = None) -> None:
        if self.start_time is None:
            self.start_time = start_time or time.time_ns()
            self._tracer.on_start(self)

    def end(self, end_time: int | None = None) -> None:
        if self.end_time is None:
            self.end_time = end_time or time.time_ns()
            self._tracer.on_end(self)

    def get_span_context(self) -> SpanContext:
        return self.context

    def is_recording(self) -> bool:
        return self.end_time is None

    def update_name(self, name: str) -> None:
        self.name = name

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self.gained_attributes = True
        for key, value in _valid(attributes).items():
            if len(self.attributes) < MAX_ATTRIBUTES or key in self.attributes:
                self.attributes[key] = value

    def add_event(self, name: str, attributes: Attributes = None, timestamp: int | None = None) -> None:
        self.events = (*self.events, sdk.Event(name, _valid(attributes or {}), timestamp))[-_MAX_EVENTS:]

    def add_link(self, context: SpanContext, attributes: Attributes = None) -> None:
        if context and context.is_valid:
            self.links = (*self.links, Link(context))[-_MAX_LINKS:]

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        given = status if isinstance(status, Status) else Status(status, description)
        if self.status.status_code is not StatusCode.OK and not given.is_unset:
            self.status = given

    def record_exception(self, *args: Any, **kwargs: Any) -> None:
        sdk.Span.record_exception(self, *args, **kwargs)  # type: ignore[arg-type]


AnySpan = sdk.ReadableSpan | OwnSpan


class OwnTracer:
    def __init__(
        self, scope: str, on_start: Callable[[OwnSpan], None], on_end: Callable[[OwnSpan], None]
    ) -> None:
        self.scope = InstrumentationScope(scope)
        self.on_start = on_start
        self.on_end = on_end

    def start_span(self, name: str, *, attributes: Attributes = None) -> OwnSpan:
        span = OwnSpan(self, name, attributes)
        span.start()
        return span

    def start_as_current_span(self, name: str, *, attributes: Attributes = None) -> "_Current":
        return _Current(self.start_span(name, attributes=attributes))


class _Current:
    def __init__(self, span: OwnSpan) -> None:
        self._span = span

    def __enter__(self) -> OwnSpan:
        self._token = context.attach(trace.set_span_in_context(self._span))
        return self._span

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        context.detach(self._token)
        try:
            if isinstance(error, Exception):
                self._span.record_exception(error)
                self._span.set_status(StatusCode.ERROR, f"{type(error).__name__}: {error}")
        finally:
            self._span.end()


def _valid(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """What the SDK would keep of them, and in the same form."""
    for key, value in attributes.items():
        if not (key and type(key) is str and type(value) is str):
            return BoundedAttributes(attributes=attributes)
    return dict(attributes)
