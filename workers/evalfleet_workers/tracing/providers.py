"""Hearing of every span in the process, whichever tracer provider makes it.

The global provider can be set only once, so that is left to the agent, whose exporters then work as usual.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, Tracer, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Decision, Sampler, SamplingResult
from opentelemetry.util.types import Attributes

from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.errors import InputError
from evalfleet_workers.execution.own_spans import MAX_ATTRIBUTES


def collect(collector: SpanProcessor) -> TracerProvider:
    """Pass all spans to the collector from now on, and give a provider that exports nowhere."""
    if getattr(trace.get_tracer_provider(), "_disabled", False):
        raise InputError(
            "OTEL_SDK_DISABLED switched off this process's tracer provider before the eval began, so traces "
            "would lack the agent's spans. Unset it, or use `evalfleet run`, which overrides it."
        )
    limits = SpanLimits(max_span_attributes=MAX_ATTRIBUTES, max_span_attribute_length=SpanLimits.UNSET)
    own = TracerProvider(ALWAYS_ON, Resource({}), shutdown_on_exit=False, span_limits=limits)
    own._disabled = False
    _adopt_every_tracer(collector)
    _stand_in_for_idle_tracers(own)
    return own


def _adopt_every_tracer(collector: SpanProcessor) -> None:
    start_span: Callable[..., trace.Span] = Tracer.start_span
    heard: weakref.WeakSet[SpanProcessor] = weakref.WeakSet()

    @functools.wraps(start_span)
    def adopting(tracer: Tracer, *args: Any, **kwargs: Any) -> trace.Span:
        if tracer.span_processor not in heard:
            # Two threads may both get here, which is harmless: a span's second start or end changes nothing.
            tracer.span_processor.add_span_processor(collector)
            heard.add(tracer.span_processor)
        if tracer.sampler is not ALWAYS_ON and not isinstance(tracer.sampler, _KeepingTrials):
            tracer.sampler = _KeepingTrials(tracer.sampler)
        return start_span(tracer, *args, **kwargs)

    Tracer.start_span = adopting  # type: ignore[assignment, method-assign]


def _stand_in_for_idle_tracers(own: TracerProvider) -> None:
    """For tracers that would record nothing: those of an unset global provider, and of a disabled one."""
    resolve = vars(trace.ProxyTracer)["_tracer"].fget
    get_tracer: Callable[..., trace.Tracer] = TracerProvider.get_tracer
    own_tracer = functools.cache(own.get_tracer)

    def resolving(proxy: trace.ProxyTracer) -> trace.Tracer:
        tracer: trace.Tracer = resolve(proxy)
        idle = isinstance(tracer, trace.NoOpTracer) and current_trial()
        return own_tracer(proxy._instrumenting_module_name) if idle else tracer

    @functools.wraps(get_tracer)
    def getting(provider: TracerProvider, *args: Any, **kwargs: Any) -> trace.Tracer:
        return get_tracer(own if provider._disabled else provider, *args, **kwargs)

    trace.ProxyTracer._tracer = property(resolving)  # type: ignore[assignment, method-assign]
    TracerProvider.get_tracer = getting  # type: ignore[assignment, method-assign]


class _KeepingTrials(Sampler):
    """Records a trial's span that the agent's sampler drops. It stays unsampled, so their exporters skip it."""

    def __init__(self, theirs: Sampler) -> None:
        self._theirs = theirs

    def should_sample(
        self,
        parent_context: Context | None,
        trace_id: int,
        name: str,
        kind: trace.SpanKind | None = None,
        attributes: Attributes = None,
        *args: Any,
        **kwargs: Any,
    ) -> SamplingResult:
        result = self._theirs.should_sample(parent_context, trace_id, name, kind, attributes, *args, **kwargs)
        if result.decision is not Decision.DROP or current_trial() is None:
            return result
        return SamplingResult(Decision.RECORD_ONLY, attributes, result.trace_state)

    def get_description(self) -> str:
        return self._theirs.get_description()
