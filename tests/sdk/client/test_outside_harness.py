"""An outside harness, against a served registry and against the local store."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio, TraceIdRatioBased
from opentelemetry.trace import NoOpTracerProvider

import evalfleet
from evalfleet import Case, ContextItem, ContextManifest, InputError, RegistryError, RegistryUnavailable
from evalfleet_core.base.ids import new_id
from evalfleet_core.base.values import to_json
from evalfleet_core.client.datasets import Datasets
from evalfleet_core.client.registry import Registry
from tests.support import Serve


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Serve(tmp_path_factory.mktemp("served") / "registry") as served:
        yield served


@pytest.fixture
def workspace():
    return new_id("workspace")


@pytest.fixture
def client(served, workspace):
    with evalfleet.Client(served.url, workspace_id=workspace) as client:
        yield client


class Relay(ThreadingHTTPServer):
    """Stands before the registry. It loses the first answer to each write, and passes nothing while `down`."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), RelayHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.onward = httpx.Client(base_url=target, trust_env=False, verify=False, timeout=60)
        self.lost = set()
        self.down = False


class RelayHandler(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.down:
            return
        answer = self.server.onward.request(self.command, self.path, content=body, headers=dict(self.headers))
        if self.command != "GET" and (self.path, body) not in self.server.lost:
            self.server.lost.add((self.path, body))
            return
        self.send_response_only(answer.status_code)
        self.send_header("Content-Type", answer.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(answer.content)

    do_GET = do_POST = do_PATCH = relay


@pytest.fixture
def relay(served):
    with Relay(served.url) as relay, relay.onward:
        threading.Thread(target=relay.serve_forever, args=(0.02,)).start()
        yield relay
        relay.shutdown()


def test_every_span_of_a_block_is_stamped_and_stored(client):
    theirs = InMemorySpanExporter()
    provider = TracerProvider(sampler=ParentBasedTraceIdRatio(0))
    provider.add_span_processor(SimpleSpanProcessor(theirs))
    tracer = provider.get_tracer("app")
    manifest = ContextManifest([ContextItem.from_prompt("system", "Be brief.")])
    subject = {"subject_kind": "agent", "subject_id": "support"}
    run = client.start_experiment("e", context_manifest=manifest, tracer_provider=provider, **subject)

    async def trial(case_id, pool):
        with run.trace(case_id):
            await asyncio.sleep(0)
            await asyncio.wrap_future(pool.submit(lambda: tracer.start_span(f"in a thread {case_id}").end()))
            for _ in range(2500 if case_id == "burst" else 1):
                tracer.start_span(f"step {case_id}").end()
        run.add_result(case_id)

    async def trials():
        with ThreadPoolExecutor(2) as pool:
            await asyncio.gather(*(trial(case_id, pool) for case_id in ("a", "b", "burst")))

    asyncio.run(trials())
    tracer.start_span("outside any block").end()

    for case_id, count in (("a", 3), ("b", 3), ("burst", 2502)):
        spans = client.trace(run.experiment_id, case_id)["spans"]
        assert len(spans) == count
        assert {span["name"] for span in spans} == {"eval.case", f"in a thread {case_id}", f"step {case_id}"}
        stamps = {
            "atlan.eval.experiment_id": run.experiment_id,
            "atlan.eval.case_id": case_id,
            "atlan.metadata.context_manifest_digest": manifest.digest,
        }
        assert all(stamps.items() <= span["attributes"].items() for span in spans)
    assert len(list(client.traces(run.experiment_id))) == 3
    assert len(theirs.get_finished_spans()) == 2508
    experiment = client.experiment(run.experiment_id)
    assert (experiment["subject_id"], experiment["config"]["context_manifest"]) == (
        "support",
        manifest.to_dict(),
    )


def test_spans_that_are_odd_late_or_failed(client):
    provider = TracerProvider()
    tracer = provider.get_tracer("app")
    run = client.start_experiment("e", tracer_provider=provider)
    with run.trace():
        odd = tracer.start_span("odd \ud800", attributes={"text": ["\udfff"], "huge": 2**70})
        odd.end()
        late = tracer.start_span("late", attributes={f"key {n}": n for n in range(128)})
        never = tracer.start_span("never")
    late.set_attributes({"one more": 1} | {f"other {n}": n for n in range(128)})
    late.end()
    with pytest.raises(KeyError) as raised, run.trace("failed"):
        raise KeyError("order")
    run.add_result("failed", error=raised.value)
    run.add_result("odd", trace_id=odd.get_span_context().trace_id)
    with pytest.warns(RuntimeWarning, match="still open"):
        report = run.finalize()
    never.end()

    assert sorted(trace["spans"][0]["name"] for trace in client.traces("latest")) == [
        "eval.case",
        "late",
        "odd \\ud800",
    ]
    attributes = client.trace("latest", "odd")["spans"][0]["attributes"]
    assert (attributes["text"], attributes["huge"]) == (["\\udfff"], str(2**70))
    assert client.trace("latest", "failed")["spans"][0]["status"] == "error"
    assert [result["error"] for result in report.results] == ["KeyError: 'order'", None]


def test_no_span_is_lost_in_silence(client):
    for provider, cause in (
        (TracerProvider(sampler=TraceIdRatioBased(0.99)), "would drop"),
        (NoOpTracerProvider(), "tracer_provider="),
    ):
        with (
            pytest.raises(InputError, match=cause),
            client.start_experiment("e", tracer_provider=provider).trace("a"),
        ):
            pytest.fail("The block ran.")
    run = client.start_experiment("e", tracer_provider=TracerProvider())
    client.open_experiment(run.experiment_id).fail()
    with pytest.raises(RegistryError, match="is failed, and can no longer change"), run.trace("a"):
        pass
    with pytest.raises(RegistryError, match="is failed"):
        run.finalize()


def test_lost_answers_store_nothing_twice_and_a_real_duplicate_is_an_error(client, relay, workspace):
    with evalfleet.Client(relay.url, workspace_id=workspace) as lossy:
        run = lossy.start_experiment("e", tracer_provider=TracerProvider())
        with run.trace("a"):
            run.add_result("a", scores={"s": True})
        with pytest.raises(RegistryError, match="refused 2 of the results") as raised:
            same = [{"case": "a", "scores": {"s": True}}, {"case": "b"}, {"case": "b"}]
            run.add_results([*same, {"case": 3, "scores": {"s": 0}}])
        report = run.finalize()

    assert raised.value.status == 409
    assert len(relay.lost) == 5
    assert [experiment["status"] for experiment in client.experiments()] == ["completed"]
    assert [result["case_id"] for result in report.results] == ["a", "b", "3"]
    assert report.summary["scores"] == {"s": {"mean": 0.5, "count": 2}}
    assert len(client.trace("latest", "a")["spans"]) == 1


def test_spans_wait_out_an_outage(client, relay, workspace):
    run = client.start_experiment("e")
    with evalfleet.Client(relay.url, workspace_id=workspace, patience_s=0) as impatient:
        run = impatient.open_experiment(run.experiment_id, tracer_provider=TracerProvider())
        relay.down = True
        with pytest.raises(RegistryUnavailable), run.trace("a"):
            pass
        assert list(client.traces("latest")) == []
        relay.down = False
        with pytest.raises(RegistryUnavailable):
            run.add_results([])  # The relay loses this answer too.
        run.add_results([])
    assert [len(trace["spans"]) for trace in client.traces("latest")] == [1]


def test_a_pinned_dataset_and_values_as_they_were_given(client, served, workspace):
    values = ["007", {"value": 1}, {"a": None}, [1], 0, False, "", "nul \0 \ud800"]

    def push(inputs):
        bodies = ({"input": value, "expected": value, "metadata": {}, "tags": []} for value in inputs)
        cases = [(f"c{n}", to_json(body)) for n, body in enumerate(bodies)]
        Datasets(Registry(served.url, workspace_id=workspace)).push("cases", [{"start": 0, "cases": cases}])

    push(values)
    run = client.start_experiment("e", dataset="cases")
    push(["edited"])
    run.add_results({"case": case, "output": case.input, "scores": {"s": 1}} for case in run.cases())
    report = run.finalize()

    assert report.passed
    for field in ("input", "expected", "output"):
        assert to_json([result[field] for result in report.results]) == to_json(values)
    assert all(result["dataset_record_id"] == result["case_id"] for result in report.results)
    with pytest.raises(RegistryError, match="absent"):
        client.start_experiment("e", dataset="absent")


def test_many_results_go_up_in_batches_and_come_back_in_pages(client):
    run = client.start_experiment("e")
    run.add_results({"case": n, "scores": {"even": n % 2 == 0}} for n in range(520))
    assert run.finalize().summary["scores"] == {"even": {"mean": 0.5, "count": 520}}
    assert [result["case_id"] for result in client.results("latest")] == [str(n) for n in range(520)]


def test_bad_input_names_its_cause_and_keeps_what_came_before(client):
    run = client.start_experiment("e")
    for result, cause in [
        ({"case": "b", "scores": {"stars": 5}}, "'b': stars: Returned 5"),
        ({"case": "b", "score": 1}, "any of output, scores"),
        ({"case": Case("no id")}, "case id None"),
        ({"case": "b", "trace_id": "abc"}, "32 hex digits"),
        ({"case": "b", "duration_s": float("nan")}, "duration_s"),
    ]:
        with pytest.raises(InputError, match=cause):
            run.add_results([{"case": cause}, result])
    assert len(list(client.results("latest"))) == 5
    for attempt, cause in [
        (lambda: client.start_experiment(""), "name '' is empty"),
        (lambda: client.start_experiment("e", config={"at": object()}), r"config\['at'\]"),
        (lambda: list(run.cases()), "has no dataset"),
        (lambda: evalfleet.Client("localhost:8000"), "url must look like"),
    ]:
        with pytest.raises(InputError, match=cause):
            attempt()


FORKING = """
    import multiprocessing
    import evalfleet
    from opentelemetry import trace

    def trial(number):
        with run.trace(number):
            trace.get_tracer("app").start_span(f"step {number}").end()
        run.add_result(number, scores={"s": 1})

    run = evalfleet.start_experiment("forked")
    trial(0)
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(trial, range(1, 30), chunksize=1)
    report = run.finalize()
    with evalfleet.Client() as client:
        steps = {result["case_id"]: client.trace("latest", result["case_id"])["spans"][1] for result in report.results}
    assert {case_id: span["name"] for case_id, span in steps.items()} == {str(n): f"step {n}" for n in range(30)}
"""


def test_forked_children_share_a_run_on_the_local_store(project):
    assert project.python(project.write("harness.py", FORKING)).stderr == ""
