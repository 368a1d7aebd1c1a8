"""The span collector, which passes every span of a trial or of a `run.trace()` block to that one's sink.

A sink is a `SpanProcessor`. It hears of spans from any tracer provider, and no provider is changed for it: the
global one can be set only once, so that is left to the agent, whose exporters work as usual.

This is the only module that leans on OpenTelemetry's internals.
"""

# Imported before any provider is made. In a forked child a provider starts a thread pool, which hangs unless
# this module's own fork handler has run first.
import concurrent.futures.thread
import copy
import functools
import threading
from collections.abc import Callable
from typing import Any

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import (
    SpanLimits,
    SpanProcessor,
    SynchronousMultiSpanProcessor,
    Tracer,
    TracerProvider,
)
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Decision, Sampler, SamplingResult

from evalfleet._boundary import origin
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import scope
from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.ids import random_bits

SINK_KEY = "evalfleet.sink"
"""The key under which a sink travels in the OpenTelemetry context."""
# Some libraries start a span in a context of their own, which holds only the parent.
sinks_by_trace: dict[int, SpanProcessor] = {}
sinks_by_parent: dict[int, SpanProcessor] = {}

_MAX_ATTRIBUTES = 10_000
"""Some instrumentors give each message several attributes, which would push out the model's name."""
_MAX_EVENTS = _MAX_LINKS = 128


@patches.once
def collect_spans() -> None:
    """Start passing spans to their sinks, and carrying the context into threads."""
    patches.wrap(Tracer, "start_span", _start_span)
    # OpenTelemetry's threading instrumentor misses a thread that overrides `run`, and leaves `Timer` patched.
    patches.wrap(threading.Thread, "start", _start_thread)
    patches.wrap(concurrent.futures.ThreadPoolExecutor, "submit", _submit)


def _start_span(start_span: Callable[..., trace.Span], tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    given = args[1] if len(args) > 1 else kwargs.get("context")
    parent = trace.get_current_span(given).get_span_context()
    sink = (
        sinks_by_trace.get(parent.trace_id)
        or context.get_value(SINK_KEY, given)
        or context.get_value(SINK_KEY)
        or sinks_by_parent.get(parent.span_id)
    )
    if isinstance(sink, SpanProcessor):
        both = SynchronousMultiSpanProcessor()  # type: ignore[no-untyped-call]
        both.add_span_processor(tracer.span_processor)
        both.add_span_processor(sink)
        tracer = copy.copy(tracer)
        tracer.span_processor = both
        if tracer.sampler is not ALWAYS_ON:
            tracer.sampler = _RecordingAll(tracer.sampler)
    return start_span(tracer, *args, **kwargs)


class _RecordingAll(Sampler):
    """A sampler that records the spans that another drops. They stay unsampled, so exporters skip them."""

    def __init__(self, theirs: Sampler) -> None:
        self._theirs = theirs

    def should_sample(self, *args: Any, **kwargs: Any) -> SamplingResult:
        result = self._theirs.should_sample(*args, **kwargs)
        if result.decision is not Decision.DROP:
            return result
        _context, _trace_id, _name, _kind, attributes, *_ = args
        return SamplingResult(Decision.RECORD_ONLY, attributes, result.trace_state)

    def get_description(self) -> str:
        return self._theirs.get_description()


def always_sampled(tracer: trace.Tracer) -> trace.Tracer:
    """Return a tracer like this one, whose spans are sampled whatever its provider's sampler says."""
    if isinstance(tracer, Tracer):
        tracer = copy.copy(tracer)
        tracer.sampler = ALWAYS_ON
    return tracer


class _Carried:
    """A function that runs in the context in which it was handed to another thread.

    A trial's function retains the patches until it has run, so it stays guarded after its eval has ended.
    """

    def __init__(self, fn: Callable[..., Any], *, background: bool = False) -> None:
        self._fn = fn
        self._context = context.get_current()
        self._scope = scope.get()._replace(background=True) if background else scope.get()
        self.release = patches.retain() if current_trial() else lambda: None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        token, outer_scope = context.attach(self._context), scope.set(self._scope)
        try:
            return self._fn(*args, **kwargs)
        finally:
            scope.reset(outer_scope)
            context.detach(token)
            self.release()


def _start_thread(start: Callable[..., None], thread: threading.Thread) -> None:
    if not context.get_current() or thread.ident is not None:
        return start(thread)
    starter = origin.nearest_caller("threading") if thread.daemon else None
    carried = _Carried(thread.run, background=starter is not None and not origin.is_users_frame(starter))

    def run() -> None:
        del thread.run  # The two refer to each other.
        carried()

    vars(thread)["run"] = run
    try:
        start(thread)
    except RuntimeError:
        carried.release()
        raise


def _submit(submit: Callable[..., Any], pool: object, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    work = _Carried(fn)
    # A pool's threads outlast this work and serve others too, so they start in no context.
    token = context.attach(Context())
    try:
        future = submit(pool, work, *args, **kwargs)
    except RuntimeError:
        work.release()
        raise
    finally:
        context.detach(token)
    add_callback = future.add_done_callback
    add_callback(lambda _: work.release())  # It may be cancelled, and never run.
    if current_trial():
        future.add_done_callback = lambda fn: add_callback(_Carried(fn))
    return future


class _UnseededIds(RandomIdGenerator):
    """Ids that an agent's `random.seed` cannot repeat, and that take nothing from its sequence."""

    def generate_span_id(self) -> int:
        return random_bits(64)

    def generate_trace_id(self) -> int:
        return random_bits(128)


@functools.cache
def own_provider() -> TracerProvider:
    """Return a provider that exports nowhere, and that no `OTEL_*` variable limits or switches off."""
    limits = SpanLimits(
        max_events=_MAX_EVENTS,
        max_links=_MAX_LINKS,
        max_span_attributes=_MAX_ATTRIBUTES,
        max_attribute_length=SpanLimits.UNSET,
        max_span_attribute_length=SpanLimits.UNSET,
    )
    own = TracerProvider(ALWAYS_ON, Resource({}), False, id_generator=_UnseededIds(), span_limits=limits)
    own._disabled = False
    return own


@patches.once
def replace_idle_tracers() -> None:
    """Have our own provider answer for tracers that record nothing: an unset provider's, and a disabled one's."""
    if getattr(trace.get_tracer_provider(), "_disabled", False):
        raise InputError(
            "OTEL_SDK_DISABLED switched off this process's tracer provider before the eval began, so traces "
            "would lack the agent's spans. Unset it, or use `evalfleet run`, which overrides it."
        )
    resolve = vars(trace.ProxyTracer)["_tracer"].fget
    own_tracer = functools.cache(own_provider().get_tracer)

    def resolving(proxy: trace.ProxyTracer) -> trace.Tracer:
        tracer: trace.Tracer = resolve(proxy)
        idle = isinstance(tracer, trace.NoOpTracer) and current_trial()
        scope = proxy._instrumenting_module_name, proxy._instrumenting_library_version
        return own_tracer(*scope) if idle else tracer

    def getting(get_tracer: Callable[..., Any], provider: TracerProvider, *args: Any, **kwargs: Any) -> Any:
        return get_tracer(own_provider() if provider._disabled else provider, *args, **kwargs)

    patches.replace(trace.ProxyTracer, "_tracer", property(resolving))
    patches.wrap(TracerProvider, "get_tracer", getting)
