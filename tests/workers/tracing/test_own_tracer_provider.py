"""An agent's own OpenTelemetry set-up keeps working, and takes nothing from the trial's trace."""

import pytest

AGENT = """
    import os, sys
    import probe
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
    from evalfleet import Eval

    exporter = InMemorySpanExporter()

    def exporting(**options):
        provider = TracerProvider(**options)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        return provider

    trace.set_tracer_provider(exporting())
    tracers = {"global": trace.get_tracer("a"), "unsampled": exporting(sampler=ALWAYS_OFF).get_tracer("b")}

    def agent(_):
        for name, tracer in {**tracers, "late": exporting().get_tracer("c")}.items():
            tracer.start_span(name, attributes={"gen_ai.usage.input_tokens": 10}).end()
        probe.log([span.name for span in exporter.get_finished_spans()])
        probe.log([name for name in ("openai", "genai_prices", "pydantic_ai") if name in sys.modules], "loaded")

    own = Eval("own", data=[{"id": "only", "input": 1}], task=agent, scores=[])
    if __name__ == "__main__":
        own.run()
"""


@pytest.mark.parametrize(
    ("how", "env", "exported"),
    [
        ("worker", {}, ["global", "late"]),
        ("caller", {}, ["global", "late"]),
        ("worker", {"OTEL_SDK_DISABLED": "true", "OTEL_TRACES_SAMPLER": "always_off"}, []),
    ],
)
def test_every_span_reaches_the_trial_and_the_agents_exporter_gets_its_usual_share(
    project, how, env, exported
):
    project.write("own.py", AGENT)
    if how == "worker":
        project.run("run", "own.py", env=env)
    else:
        project.python("own.py", env=env)
    spans = project.read_json("trace", "latest", "only")["spans"]
    [task] = [span["span_id"] for span in spans if span["name"] == "eval.task"]
    assert {span["name"] for span in spans if span["parent_span_id"] == task} == {
        "global",
        "unsampled",
        "late",
    }
    assert project.calls() == [exported]
    assert project.calls("loaded") == [[]]


def test_a_provider_that_was_disabled_before_the_run_is_refused(project):
    project.write("own.py", AGENT)
    assert "OTEL_SDK_DISABLED" in project.python("own.py", env={"OTEL_SDK_DISABLED": "true"}, code=1).stderr
    assert project.calls() == []
