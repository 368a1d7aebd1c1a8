"""OTLP/JSON requests, built by hand."""

import os

START_S = 1_800_000_000
"""A Friday, at 08:00 UTC."""


def new_trace_id():
    return os.urandom(16).hex()


def span(trace_id, number, *, parent=None, at_s=0, ms=10, failed=False, name=None, attributes=None):
    """Spans are numbered from 1 within their trace."""
    start_ns = int((START_S + at_s) * 1000) * 10**6
    return {
        "traceId": trace_id,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name or f"span {number}",
        "startTimeUnixNano": str(start_ns),
        "endTimeUnixNano": str(start_ns + ms * 10**6),
        "status": {"code": 2, "message": "it broke"} if failed else {},
        "attributes": pairs(attributes or {}),
    }


def pairs(attributes):
    kinds = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}
    return [
        {"key": key, "value": value if isinstance(value, dict) else {kinds[type(value)]: value}}
        for key, value in attributes.items()
    ]


def request(experiment_id, spans):
    """The experiment is named on the resource."""
    resource = {"service.name": "harness"} | (
        {"atlan.eval.experiment_id": experiment_id} if experiment_id else {}
    )
    return {
        "resourceSpans": [{"resource": {"attributes": pairs(resource)}, "scopeSpans": [{"spans": spans}]}]
    }


def send(client, experiment_id, spans, url=None):
    """The answer's `partialSuccess`, or None."""
    response = client.post(f"{url or client.url}/otel/v1/traces", json=request(experiment_id, spans))
    assert response.status_code == 200, response.text
    return response.json().get("partialSuccess")
