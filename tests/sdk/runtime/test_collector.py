"""What the collector needs of OpenTelemetry's internals. These fail when a new version shifts them."""

import random

import pytest
from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from evalfleet import Case, InputError
from evalfleet._boundary.policy import Policy
from evalfleet._runtime import collector
from evalfleet._runtime.patches import patches
from evalfleet._runtime.trial import TRIAL_KEY, Trial


class Sink(collector.SpanProcessor):
    def __init__(self):
        self.spans = []

    def on_end(self, span):
        self.spans.append((span.instrumentation_scope.name, span.name))


@pytest.fixture
def sink():
    release, sink = patches.retain(), Sink()
    collector.collect_spans()
    collector.replace_idle_tracers()
    scope = {collector.SINK_KEY: sink, TRIAL_KEY: Trial(Case(1), Policy(), trace.NoOpTracer())}
    token = context.attach(context.Context(scope))
    yield sink
    context.detach(token)
    release()


def test_a_tracer_takes_its_processor_and_sampler_from_its_attributes(sink):
    exporter, provider = InMemorySpanExporter(), TracerProvider(ALWAYS_OFF)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("agent")
    with tracer.start_as_current_span("dropped", attributes={"kept": 1}) as dropped:
        collector.always_sampled(tracer).start_span("sampled").end()
    assert dropped.attributes == {"kept": 1}
    assert sink.spans == [("agent", "sampled"), ("agent", "dropped")]
    assert [span.name for span in exporter.get_finished_spans()] == ["sampled"]


def test_idle_tracers_record_in_a_trial(sink, monkeypatch):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    trace.get_tracer("unset").start_span("a").end()
    TracerProvider().get_tracer("disabled").start_span("b").end()
    assert sink.spans == [("unset", "a"), ("disabled", "b")]


def test_a_disabled_global_provider_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", TracerProvider())
    with pytest.raises(InputError, match="OTEL_SDK_DISABLED"):
        collector.replace_idle_tracers.__wrapped__()


def test_our_provider_heeds_neither_the_environment_nor_a_seed(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "1")
    monkeypatch.setenv("OTEL_ATTRIBUTE_COUNT_LIMIT", "1")
    state = random.getstate()
    span = (
        collector.own_provider.__wrapped__().get_tracer("a").start_span("b", attributes={"c": "dd", "e": 1})
    )
    assert (dict(span.attributes), random.getstate()) == ({"c": "dd", "e": 1}, state)
