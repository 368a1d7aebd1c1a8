"""Logs, metrics, and traces in the user's own collector."""

import json
import os
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from prometheus_client.parser import text_string_to_metric_families

from evalfleet_workers.forwarding import Forwarder, forwarding
from tests.support import Serve, free_port, wait_until
from tests.support.collector import Collector

NAME = 'a "quoted" \\ name'
EVAL = f"""
    import probe
    from evalfleet import Eval, tool
    from opentelemetry import trace

    @tool
    def look_up(n):
        with trace.get_tracer("crm", "1.2").start_as_current_span("fetch", kind=trace.SpanKind.CLIENT):
            return n

    def agent(n):
        if n == 0:
            raise ValueError("no zero")
        if n >= 3:
            probe.log(n)
            probe.wait_at()
        return look_up(n)

    ev = Eval({NAME!r}, data=[{{"id": f"c {{n}}", "input": n, "expected": n}} for n in range(10)], task=agent)

    if __name__ == "__main__":
        print(ev.run().summary["outcomes"]["ok"])
"""


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


def scrape(registry, key):
    response = registry.request("GET", "/metrics", headers={"Authorization": f"Bearer {key}"})
    families = text_string_to_metric_families(response.raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels.get("name", NAME) for sample in samples} == {NAME}
    return {
        sample.labels.get("outcome") or sample.name.removeprefix("evalfleet_"): sample.value
        for sample in samples
    }


@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_a_fleet_can_be_watched(fleet, project, collector, postgres_url, tmp_path):
    project.write("watched.py", EVAL)
    env = collector.env | {"EVALFLEET_LOG_LEVEL": "debug"}
    worker = fleet.add_worker("--log-format", "json", concurrency=2, env=env)
    started_ns = time.time_ns()
    run = project.start("run", "watched.py", "--concurrency", "5", "--json")
    keys = {"EVALFLEET_API_KEY": fleet.api_key, "EVALFLEET_READ_KEY": "reader"}
    second = fleet.add(Serve(tmp_path / "second", env=keys | {"EVALFLEET_DATABASE_URL": postgres_url}))
    assert second.request("GET", "/metrics").status_code == 401

    expected = {
        "workers": 1,
        "slots": 2,
        "slots_in_use": 2,
        "slots_wanted": 5,
        "trials_waiting": 5,
        "experiment_trials": 10,
        "experiment_trials_done": 3,
        "experiment_trials_running": 2,
        "experiment_paused": 0,
        "ok": 2,
        "error": 1,
        "crashed": 0,
    }
    run.wait_until(lambda: expected.items() <= scrape(second, "reader").items(), "the pool was full")
    assert expected.items() <= scrape(fleet.registry, fleet.api_key).items()

    project.open_gate()
    experiment_id = run.wait().expect(1).json["experiment_id"]
    after = scrape(second, "reader")
    assert (after["slots_wanted"], after["slots_in_use"], after.get("experiment_trials")) == (0, 0, None)

    entries = [json.loads(line) for line in worker.stderr.splitlines()]
    assert all({"time", "level", "message"} <= set(entry) for entry in entries)
    seen = {(e["experiment_id"], e["case_id"], e["trial"], e["attempt"]) for e in entries if "case_id" in e}
    assert seen == {(experiment_id, f"c {n}", 0, 1) for n in range(10)}

    wait_until(lambda: len(collector.roots()) == 10, "the collector to have every trace")
    assert (set(collector.requests), collector.services) == ({("/v1/traces", "evals")}, {"nightly"})
    stored = project.json("trace", experiment_id, "c 1")
    copied = [span for span in collector.spans if span.trace_id.hex() == stored["trace_id"]]
    assert {(s.span_id.hex(), s.parent_span_id.hex() or None, s.name, len(s.attributes)) for s in copied} == {
        (s["span_id"], s["parent_span_id"], s["name"], len(s["attributes"])) for s in stored["spans"]
    }
    assert [span.kind for span in copied if span.name == "fetch"] == [copied[0].SPAN_KIND_CLIENT]
    assert (collector.scopes["fetch"], collector.scopes["eval.case"][0]) == (("crm", "1.2"), "evalfleet")
    [queued] = [span for span in copied if span.name == "eval.queue"]
    told = {attribute.key: attribute.value.string_value for attribute in queued.attributes}
    assert (queued.kind, told["messaging.system"]) == (queued.SPAN_KIND_CONSUMER, "celery")
    assert told["messaging.message.id"] == f"{experiment_id}:c 1#0"
    assert f"Worker {told['evalfleet.worker.id']} is ready" in worker.stderr
    assert started_ns < queued.start_time_unix_nano < queued.end_time_unix_nano
    assert [root.status.message for root in collector.roots() if root.status.message] == [
        "ValueError: no zero"
    ]


def test_eval_run_forwards_its_traces_before_it_returns(project, collector):
    project.write("watched.py", EVAL)
    project.open_gate()
    assert project.python("watched.py", env=collector.env).stdout == "9\n"
    assert len(collector.roots()) == 10


@pytest.mark.drill
def test_a_collectors_outage_does_not_harm_a_run(project):
    project.write("watched.py", EVAL)
    project.open_gate()
    nobody = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{free_port()}/v1/traces"}
    finished = project.run("run", "watched.py", "--max-errors", "1", "--json", env=nobody)
    assert finished.json["summary"]["outcomes"] == {"ok": 9, "error": 1}
    assert "10 of 10 traces did not reach your collector" in finished.stderr
    assert "Traceback" not in finished.stderr


def test_a_stalled_collector_costs_bounded_memory_and_never_blocks(caplog):
    stalled, released, exported = threading.Event(), threading.Event(), []

    class Slow(SpanExporter):
        def export(self, spans):
            stalled.set()
            released.wait(60)
            exported.extend(spans)
            return SpanExportResult.SUCCESS

    span = {"span_id": "1" * 16, "parent_span_id": None, "name": "s", "start_ns": 1, "end_ns": 2}
    body = json.dumps(span | {"status": "ok", "attributes": {}})
    commit = {"trace_id": "1" * 32, "spans": [(span["span_id"], body)]}
    forwarder = Forwarder(Slow(), max_waiting_bytes=5 * len(body))
    forwarder.offer(commit)
    assert stalled.wait(60)
    for _ in range(99):
        forwarder.offer(commit)
    released.set()
    forwarder.close()
    assert len(exported) == 6
    assert "94 of 100 traces" in caplog.text
    assert caplog.text.count("away or slow") == 1


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", " ", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "must be http/protobuf or grpc"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc", "Install opentelemetry-exporter-otlp-proto-grpc"),
    ],
)
def test_forwarding_stays_off_unless_it_can_work(monkeypatch, caplog, name, value, warning):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc", None)
    monkeypatch.setattr(
        os, "environ", {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}", name: value}
    )
    leases = SimpleNamespace(on_stored=None)
    with forwarding(leases):
        assert leases.on_stored is None
    assert warning in caplog.text
    assert bool(caplog.text) == bool(warning)


def test_a_case_id_cannot_forge_a_line_of_the_text_log(project):
    script = """
        import logging
        from evalfleet_cli.logs import log_to_stderr

        log_to_stderr()
        logging.getLogger("evalfleet").info("Ended.", extra={"case_id": 'a "b"\\nERROR', "attempt": 2})
    """
    [line] = project.python(project.write("logs.py", script)).stderr.splitlines()
    assert line.endswith(r'INFO    Ended. case_id="a \"b\"\nERROR" attempt=2')
