"""Bodies that are encoded, too large or odd."""

import base64
import gzip
import json
from pathlib import Path

import psutil
import pytest

from evalfleet_registry.http.body_limits import MAX_DEPTH, max_bytes
from tests.support.outside import refusal

MIB = 2**20
MAX_BODY_BYTES = max_bytes("/eval/v1/experiments")

before_the_store = pytest.mark.parametrize("served", ["sqlite"], indirect=True)


def send(client, content, path="experiments", method="POST", **headers):
    headers = {"Content-Type": "application/json"} | {f"Content-{k.title()}": v for k, v in headers.items()}
    return client.request(method, path, content=content, headers=headers)


def with_config(client, text):
    return json.dumps(client.named(config={"x": "HERE"})).replace('"HERE"', text).encode()


@before_the_store
def test_encoded_bodies_are_decoded(client):
    for encoding, encode in {
        "gzip": gzip.compress,
        "base64": base64.b64encode,
        "gzip, base64": lambda body: base64.encodebytes(gzip.compress(body)),
    }.items():
        assert send(client, encode(with_config(client, "1")), encoding=encoding).json()["config"] == {"x": 1}


@before_the_store
def test_each_malformed_body_gets_its_code(client):
    body = with_config(client, "1")
    assert refusal(send(client, body, encoding="gzip")) == (400, "invalid_gzip")
    assert refusal(send(client, gzip.compress(body)[:-9], encoding="gzip")) == (400, "invalid_gzip")
    assert refusal(send(client, body, encoding="base64")) == (400, "invalid_base64")
    assert refusal(send(client, body, encoding="br")) == (415, "unsupported_content_encoding")
    assert refusal(send(client, body, type="text/plain")) == (415, "unsupported_content_type")
    for broken in (body[:-1], body.decode().encode("utf-16"), b'{"name": "\xff"}'):
        assert refusal(send(client, broken)) == (400, "invalid_json")
    for number in ("NaN", "-Infinity", "1e999", "1E+0999", "9" * 400 + ".0", "9" * 5000):
        assert refusal(send(client, with_config(client, number))) == (400, "invalid_json"), number[:9]
    assert client.items("experiments") == []


def test_odd_values_within_the_limits_are_kept(client):
    inside = MAX_DEPTH - 2
    for text in (
        "[" * inside + "]" * inside,
        json.dumps(["\\", '\\"' + "[" * 500 + "NaN", "\0\ud800"]),
        "[1e300, 1e-999, " + "9" * 400 + "]",
    ):
        made = send(client, with_config(client, text)).json()
        assert client.get(f"experiments/{made['id']}").json()["config"] == {"x": json.loads(text)}
    for depth in (inside + 1, 200_000):
        response = send(client, with_config(client, "[" * depth + "]" * depth))
        assert refusal(response) == (422, "validation_failed")
        assert str(MAX_DEPTH) in response.json()["detail"]


@before_the_store
def test_size_is_bounded_whether_declared_or_streamed(client):
    def stream(size):
        return (b" " * MIB for _ in range(size // MIB + 1))

    assert refusal(send(client, stream(MAX_BODY_BYTES))) == (413, "payload_too_large")
    assert refusal(send(client, stream(MAX_BODY_BYTES), encoding="gzip")) == (
        413,
        "compressed_payload_too_large",
    )


@pytest.mark.parametrize(
    ("path", "mebibytes"),
    [
        ("/eval/v1/experiments/search", 0.25),
        ("/eval/v1/datasets/search", 0.25),
        ("/eval/v1/experiments/e/traces/stats/query", 0.25),
        ("/fleet/v1/experiments/e/traces/read", 0.25),
        ("/fleet/v1/heartbeat", 1),
        ("/eval/v1/experiments/e/archive", 1),
        ("/no/such/route", 1),
        ("/eval/v1/experiments/e", 16),
        ("/eval/v1/scorers", 16),
        ("/fleet/v1/datasets/d/experiments", 16),
        ("/fleet/v1/pushes/p/cases", 64),
        ("/eval/v1/experiments/e/results/bulk", 64),
        ("/eval/v1/datasets/d/records/r", 64),
        ("/otel/v1/traces", 64),
        ("/fleet/v1/sync", 256),
    ],
)
def test_each_route_has_a_limit_that_fits_it(path, mebibytes):
    assert max_bytes(path) == mebibytes * MIB


@before_the_store
def test_a_large_search_is_refused_however_it_comes(client):
    body = json.dumps({"filters": [[]] * 100_000}).encode()
    assert refusal(send(client, body, "experiments/search")) == (413, "payload_too_large")
    assert send(client, gzip.compress(body), "experiments/search", encoding="gzip").status_code == 413
    for upload, status in [(f"{'a' * 32}/{len(body)}", 413), (f"{'a' * 32}/2", 503), ("odd", 400)]:
        assert client.post("experiments/search", headers={"X-Evalfleet-Upload": upload}).status_code == status


@pytest.mark.skipif(not psutil.LINUX, reason="Reads the peak memory from /proc")
@before_the_store
def test_a_body_that_inflates_to_gigabytes_is_refused_in_bounded_memory(client, served):
    def peak_bytes():
        return int(Path(f"/proc/{served.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    before = peak_bytes()
    response = send(client, gzip.compress(b" " * 8 * MIB) * 500, encoding="gzip")
    assert refusal(response) == (413, "decompressed_payload_too_large")
    assert peak_bytes() - before < 3 * MAX_BODY_BYTES


def test_no_odd_value_in_any_field_is_a_server_error(client):
    """Each field that the OpenAPI document lists is tried alone, in a body that is otherwise valid."""
    document = client.get(f"{client.url}/openapi.json").json()
    experiment = f"experiments/{client.create('experiments')['id']}"
    scorer = f"scorers/{client.create('scorers', scorer_kind='code')['id']}"
    session = {"subject_kind": "agent", "subject_id": "a", "session_status": "completed"}
    odd = ["a\0b", "\ud800", 2**70, {"\0": 1, "\ud800": 2**70}]
    statuses = set()
    for method, path, schema, required in [
        ("POST", "experiments", "NewExperiment", {}),
        ("PATCH", experiment, "ExperimentPatch", {}),
        ("POST", f"{experiment}/results", "NewResult", {}),
        ("POST", "experiments/search", "Search", {}),
        ("POST", "scorers", "NewScorer", {"scorer_kind": "code"}),
        ("PATCH", scorer, "ScorerPatch", {"name": None}),
        ("POST", f"{client.url}/agent/v1/sessions", "NewSession", session),
    ]:
        fields = {
            field
            for name, described in document["components"]["schemas"].items()
            if name.endswith(schema)
            for field in described["properties"]
        }
        assert fields
        for field in sorted(fields):
            for value in odd:
                response = send(client, json.dumps(client.named(**required | {field: value})), path, method)
                assert response.status_code < 500, (schema, field, value)
                statuses.add(response.status_code)
    assert {200, 201, 422} <= statuses
    assert client.patch(experiment, json={"experiment_status": "completed"}).status_code == 200
    for path in ("experiments", f"{experiment}/results", "scorers", f"{client.url}/fleet/v1/experiments"):
        assert client.items(path)
    assert client.get("experiments/a%00b").status_code in (404, 422)
