"""An OTLP export request, as the spans that the store keeps."""

import base64
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from evalfleet_core.model.results import Span as StoredSpan
from evalfleet_core.traces.model_calls import SCOPE
from evalfleet_registry.refusals import Refusal, TooLarge

MAX_REQUEST_SPANS = 20_000
MAX_REQUEST_BYTES = 128_000_000
"""With a resource's attributes counted for each of its spans, since that is how they are stored."""

_AS_ROOT = "atlan.internal.as_root"
_STATUSES: dict[int, Literal["ok", "error"]] = {1: "ok", 2: "error"}
_KINDS: dict[int, str] = {2: "server", 3: "client", 4: "producer", 5: "consumer"}
_IDS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")


def from_protobuf(body: bytes) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    try:
        request.ParseFromString(body)
    except DecodeError as error:
        raise Refusal(f"The body is not an OTLP ExportTraceServiceRequest: {error}") from None
    return request


def from_json(body: bytes) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    try:
        document = json.loads(body, object_pairs_hook=_as_protobuf_json)
        if not isinstance(document, dict):
            raise ValueError("it is not an object")
        json_format.ParseDict(document, request, ignore_unknown_fields=True)
    except Exception as error:  # Beside its ParseError, protobuf's parser lets built-in errors through.
        raise Refusal(f"The body is not OTLP/JSON: {str(error)[:500]}", "invalid_json") from None
    return request


def _as_protobuf_json(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """OTLP writes ids in hex, where protobuf has base64. A JavaScript client may cut a surrogate pair in two."""
    fields = {
        key: value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
        for key, value in pairs
    }
    for key in _IDS:
        if isinstance(value := fields.get(key), str):
            try:
                fields[key] = base64.b64encode(bytes.fromhex(value)).decode()
            except ValueError:
                raise ValueError(f"{key} must be hex, not {value[:40]!r}") from None
    return fields


def spans(request: ExportTraceServiceRequest) -> Iterator[tuple[str, StoredSpan] | None]:
    """Each span with its trace's id, or None for one without valid ids. It inherits its resource's attributes."""
    _check_size(request)
    for resource in request.resource_spans:
        of_resource = _attributes(resource.resource.attributes)
        for scope in resource.scope_spans:
            inherited = of_resource | ({SCOPE: scope.scope.name} if scope.scope.name else {})
            for span in scope.spans:
                valid = _is_id(span.trace_id, 16) and _is_id(span.span_id, 8)
                yield (span.trace_id.hex(), _span(span, inherited)) if valid else None


def _check_size(request: ExportTraceServiceRequest) -> None:
    count = size = 0
    for resource in request.resource_spans:
        resource_size = resource.resource.ByteSize()
        for scope in resource.scope_spans:
            count += len(scope.spans)
            size += (resource_size + len(scope.scope.name)) * len(scope.spans)
    if count > MAX_REQUEST_SPANS:
        raise TooLarge(
            f"A request holds at most {MAX_REQUEST_SPANS:,} spans, not {count:,}. Send smaller batches."
        )
    if size > MAX_REQUEST_BYTES:
        raise TooLarge(
            f"Copied to each span, the resources' attributes pass {MAX_REQUEST_BYTES // 10**6} MB. "
            "Send smaller batches."
        )


def _is_id(value: bytes, length: int) -> bool:
    return len(value) == length and any(value)


def _span(span: Span, inherited: dict[str, Any]) -> StoredSpan:
    attributes = inherited | _attributes(span.attributes)
    has_parent = _is_id(span.parent_span_id, 8) and attributes.get(_AS_ROOT) is not True
    body: StoredSpan = {
        "span_id": span.span_id.hex(),
        "parent_span_id": span.parent_span_id.hex() if has_parent else None,
        "name": span.name,
        "start_ns": span.start_time_unix_nano,
        "end_ns": max(span.start_time_unix_nano, span.end_time_unix_nano),
        "status": _STATUSES.get(span.status.code, "unset"),
        "attributes": attributes,
    }
    if span.kind in _KINDS:
        body["kind"] = _KINDS[span.kind]
    if span.status.message:
        body["status_message"] = span.status.message
    if span.events:
        body["events"] = [
            {"name": event.name, "time_ns": event.time_unix_nano, "attributes": _attributes(event.attributes)}
            for event in span.events
        ]
    if span.links:
        body["links"] = [
            {"trace_id": link.trace_id.hex(), "span_id": link.span_id.hex()} for link in span.links
        ]
    return body


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _attributes(value.kvlist_value.values)
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
        case "double_value" if not math.isfinite(value.double_value):
            return json.dumps(value.double_value)
        case field:
            return getattr(value, field)
