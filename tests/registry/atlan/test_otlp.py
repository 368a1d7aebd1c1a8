"""Span ingestion, on both databases."""

import gzip
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf import json_format
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from evalfleet_registry.atlan import otlp as route
from evalfleet_registry.store.traces.intake import MAX_TRACE_SPANS
from tests.support import Serve
from tests.support.otlp import new_trace_id, request, send, span
from tests.support.outside import Client, refusal

PROTOBUF = {"Content-Type": "application/x-protobuf"}


def status_of(response):
    """The HTTP status and the message of a refusal, which is a `Status` in the request's own encoding."""
    if response.request.headers["Content-Type"] == "application/json":
        status = json_format.Parse(response.content, Status())
    else:
        assert response.headers["Content-Type"] == "application/x-protobuf"
        status = Status.FromString(response.content)
    assert status.code and status.message
    return response.status_code, status.message


@pytest.fixture
def experiment(client):
    return client.create("experiments")["id"]


def stored(client, experiment):
    traces = client.items(f"{client.url}/fleet/v1/experiments/{experiment}/traces")
    return {trace["trace_id"]: trace["spans"] for trace in traces}


def protobuf(document):
    return route.from_json(json.dumps(document).encode())


def test_json_and_gzipped_protobuf_store_the_same_span(client, experiment):
    attributes = {
        "text": "é\0",
        "flag": False,
        "big": {"intValue": str(2**63 - 1)},
        "nan": {"doubleValue": "NaN"},
        "bytes": {"bytesValue": "AP8="},
        "list": {"arrayValue": {"values": [{"intValue": 1}, {}]}},
        "map": {"kvlistValue": {"values": [{"key": "k", "value": {"doubleValue": 0.5}}]}},
    }
    more = {
        "kind": 3,
        "events": [{"name": "exception", "timeUnixNano": "7"}],
        "links": [{"traceId": "ab" * 16, "spanId": "cd" * 8}],
        "aFieldOfALaterVersion": 1,
    }
    one, other = new_trace_id(), new_trace_id()
    assert send(client, experiment, [span(one.upper(), 1, failed=True, attributes=attributes) | more]) is None
    body = protobuf(request(experiment, [span(other, 1, failed=True, attributes=attributes) | more]))
    response = client.post(
        f"{client.url}/otel/v1/traces",
        content=gzip.compress(body.SerializeToString()),
        headers=PROTOBUF | {"Content-Encoding": "gzip"},
    )
    assert (response.status_code, response.content) == (200, b"")

    traces = stored(client, experiment)
    assert traces[one] == traces[other]
    assert traces[one] == [
        {
            "span_id": "0000000000000001",
            "parent_span_id": None,
            "name": "span 1",
            "start_ns": 1_800_000_000_000_000_000,
            "end_ns": 1_800_000_000_010_000_000,
            "status": "error",
            "status_message": "it broke",
            "kind": "client",
            "events": [{"name": "exception", "time_ns": 7, "attributes": {}}],
            "links": [{"trace_id": "ab" * 16, "span_id": "cd" * 8}],
            "attributes": {
                "service.name": "harness",
                "atlan.eval.experiment_id": experiment,
                "text": "é\0",
                "flag": False,
                "big": 2**63 - 1,
                "nan": "NaN",
                "bytes": "AP8=",
                "list": [1, None],
                "map": {"k": 0.5},
            },
        }
    ]


def test_children_come_first_and_the_root_completes_the_trace(client, experiment):
    trace = new_trace_id()
    send(client, experiment, [span(trace, 2, parent=1, at_s=1)])
    (early,) = client.items(f"experiments/{experiment}/traces")
    root = span(trace, 1, parent=99, ms=5000, attributes={"atlan.internal.as_root": True})
    # These name no experiment, and follow the trace that is already stored.
    assert send(client, None, [root, span(trace, 2, parent=1, name="a later copy")]) is None
    (late,) = client.items(f"experiments/{experiment}/traces")

    assert (early["is_complete"], early["root_span_id"]) == (False, None)
    assert (late["is_complete"], late["root_span_name"], late["duration_ms"]) == (True, "span 1", 5000)
    assert [found["name"] for found in stored(client, experiment)[trace]] == ["span 1", "span 2"]


@pytest.mark.drill
def test_two_registries_merge_repeated_batches_at_once(postgres_url, tmp_path):
    env = {"EVALFLEET_DATABASE_URL": postgres_url, "EVALFLEET_API_KEY": "key"}
    with (
        Serve(tmp_path / "a", env=env) as a,
        Serve(tmp_path / "b", env=env) as b,
        Client(a.url, "key") as client,
    ):
        traces = {new_trace_id(): client.create("experiments")["id"] for _ in range(3)}
        spans = 2 * [
            span(trace, number, attributes={"atlan.eval.experiment_id": experiment})
            for trace, experiment in traces.items()
            for number in range(1, 31)
        ]
        random.Random(1).shuffle(spans)
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(
                lambda at: send(client, None, spans[at : at + 5], (a, b)[at % 2].url), range(0, len(spans), 5)
            )
            assert set(answers) == {None}
        for trace, experiment in traces.items():
            assert [int(found["span_id"], 16) for found in stored(client, experiment)[trace]] == [
                *range(1, 31)
            ]


def test_spans_with_no_place_are_counted_and_the_rest_stored(client, experiment):
    with Client(client.url, client.api_key) as neighbour:
        theirs = neighbour.create("experiments")["id"]
        good = new_trace_id()
        spans = [
            span(trace, 1, attributes={"atlan.eval.experiment_id": named} if named else {})
            for trace, named in [
                (good, experiment),
                (new_trace_id(), theirs),
                (new_trace_id(), "nul\0"),
                (new_trace_id(), None),
                ("0" * 32, experiment),
                ("abcd", experiment),
            ]
        ]
        body = protobuf(request(None, spans)).SerializeToString()
        response = client.post(f"{client.url}/otel/v1/traces", content=body, headers=PROTOBUF)
        answer = ExportTraceServiceResponse.FromString(response.content).partial_success

        assert (response.status_code, answer.rejected_spans) == (200, 5)
        for reason in (f"no experiment {theirs!r}", "atlan.eval.experiment_id", "16 bytes"):
            assert reason in answer.error_message
        assert (list(stored(client, experiment)), stored(neighbour, theirs)) == ([good], {})
        assert send(neighbour, None, [span(good, 2)])["rejectedSpans"] == "1"


def test_an_experiment_that_has_ended_takes_only_repeats(client, experiment):
    trace = new_trace_id()
    send(client, experiment, [span(trace, 1)])
    client.patch(f"experiments/{experiment}", json={"experiment_status": "completed"}).raise_for_status()

    assert send(client, experiment, [span(trace, 1)]) is None
    assert send(client, experiment, [span(trace, 2), span(new_trace_id(), 1)]) == {
        "rejectedSpans": "2",
        "errorMessage": f"{experiment} is completed, and can no longer change.",
    }
    assert [len(spans) for spans in stored(client, experiment).values()] == [1]


def test_a_fleets_experiment_takes_no_spans(client):
    new = {
        "experiment_id": f"experiment_{new_trace_id()[:26]}",
        "name": "ours",
        "config": {},
        "plan": {"trials": 1, "verify_timeout_s": 0, "cases_digest": "", "code": None},
        "scorers": [],
        "driver": "caller",
        "driver_id": "me",
        "concurrency": None,
    }
    client.post(f"{client.url}/fleet/v1/experiments", json=new).raise_for_status()
    assert "run by evalfleet" in send(client, new["experiment_id"], [span(new_trace_id(), 1)])["errorMessage"]
    assert stored(client, new["experiment_id"]) == {}


@pytest.mark.parametrize("served", ["sqlite"], indirect=True)
def test_span_counts_are_limited(client, experiment):
    trace = new_trace_id()

    def post(count):
        body = protobuf(request(experiment, []))
        for number in range(1, count + 1):
            added = body.resource_spans[0].scope_spans[0].spans.add()
            added.trace_id, added.span_id = bytes.fromhex(trace), number.to_bytes(8)
        return client.post(f"{client.url}/otel/v1/traces", content=body.SerializeToString(), headers=PROTOBUF)

    assert status_of(post(route.MAX_REQUEST_SPANS + 1))[0] == 413
    assert stored(client, experiment) == {}
    assert post(MAX_TRACE_SPANS).content == b""
    assert send(client, experiment, [span(trace, MAX_TRACE_SPANS + 1)]) == {
        "rejectedSpans": "1",
        "errorMessage": "A trace holds at most 20,000 spans.",
    }


@pytest.mark.parametrize("served", ["sqlite"], indirect=True)
def test_a_body_that_is_not_otlp_is_refused(client):
    url = f"{client.url}/otel/v1/traces"
    for changes, status, words in [
        ({}, 400, "not an OTLP"),
        ({"Authorization": "Bearer wrong"}, 401, "EVALFLEET_API_KEY"),
        ({"Content-Encoding": "gzip"}, 400, "not gzip"),
        ({"Content-Type": "text/plain"}, 415, "Send spans as"),
    ]:
        answered, message = status_of(client.post(url, content=b"\xff\xff", headers=PROTOBUF | changes))
        assert (answered, words in message) == (status, True), message
    asking = PROTOBUF | {"Accept": "application/problem+json"}
    assert refusal(client.post(url, content=b"\xff\xff", headers=asking)) == (400, "invalid_request")
    odd_spans = [
        {"traceId": "not hex"},
        {"name": 1},
        {"kind": []},
        {"startTimeUnixNano": -1},
        {"status": 3},
        None,
    ]
    for document in ([], "text", {"resourceSpans": 1}, *(request(None, [odd]) for odd in odd_spans)):
        assert status_of(client.post(url, json=document))[0] == 400, document
    assert client.post(url, json={}).json() == {}


def test_half_a_surrogate_pair_costs_no_span(client, experiment):
    def post(document):
        headers = {"Content-Type": "application/json"}
        return client.post(f"{client.url}/otel/v1/traces", content=json.dumps(document), headers=headers)

    trace = new_trace_id()
    assert post(request(experiment, [span(trace, 1, attributes={"cut": "so \ud83d"})])).json() == {}
    assert stored(client, experiment)[trace][0]["attributes"]["cut"] == "so \\ud83d"
    assert post({"\ud800": 1}).status_code in (200, 400)
