"""Taking in spans over OTLP/HTTP, and converting them to the form that the store keeps."""

import base64
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from evalfleet_core.model.results import Span
from evalfleet_core.secrets.headers import without_credentials
from evalfleet_core.traces.model_calls import SCOPE
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.refusals import Refusal, TooLarge, Unsupported
from evalfleet_registry.store.traces import intake

router = APIRouter(tags=["traces"])

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_CONTENT = {
    _PROTOBUF: {"schema": {"type": "string", "format": "binary"}},
    _JSON: {"schema": {"type": "object"}},
}
_BAD_IDS = "A span needs a trace id of 16 bytes and a span id of 8, neither all zeros."
_REASONS_GIVEN = 5
MAX_REQUEST_SPANS = 20_000
MAX_REQUEST_BYTES = 128_000_000
"""The limit counts a resource's attributes for each of its spans, since that is how they are stored."""

_AS_ROOT = "atlan.internal.as_root"
_STATUSES: dict[int, Literal["ok", "error"]] = {1: "ok", 2: "error"}
_KINDS: dict[int, str] = {2: "server", 3: "client", 4: "producer", 5: "consumer"}
_IDS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")


async def _body(request: Request) -> bytes:
    return await request.body()


@router.post(
    "/otel/v1/traces",
    responses={200: {"content": _CONTENT}},
    openapi_extra={"requestBody": {"required": True, "content": _CONTENT}},
)
def export_spans(
    request: Request, store: Store, workspace: Workspace, body: Annotated[bytes, Depends(_body)]
) -> Response:
    """Store an `ExportTraceServiceRequest`. `partial_success` counts the spans that were not stored, and says why."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type not in _CONTENT:
        raise Unsupported(f"Send spans as {_PROTOBUF} or as {_JSON}.")
    export = from_json(body) if media_type == _JSON else _from_protobuf(body)
    _check_size(export)
    by_trace, rejected = _by_trace(export)
    with store.write() as conn:
        rejected += intake.store(conn, workspace, by_trace)
    answer = ExportTraceServiceResponse()
    if rejected:
        reasons = [why for why, _ in rejected.most_common(_REASONS_GIVEN)]
        answer.partial_success.rejected_spans = rejected.total()
        answer.partial_success.error_message = " ".join(reasons)
    if media_type == _JSON:
        return Response(json_format.MessageToJson(answer, indent=None), media_type=_JSON)
    return Response(answer.SerializeToString(), media_type=_PROTOBUF)


def _from_protobuf(body: bytes) -> ExportTraceServiceRequest:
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
    """Turn OTLP's hex ids into protobuf's base64, and escape a surrogate pair that JavaScript cut in two."""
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


def _by_trace(request: ExportTraceServiceRequest) -> tuple[dict[str, list[Span]], intake.Rejections]:
    """Group the spans by trace, and count those without valid ids. A span inherits its resource's attributes."""
    by_trace: dict[str, list[Span]] = defaultdict(list)
    rejected = intake.Rejections()
    for resource in request.resource_spans:
        of_resource = _attributes(resource.resource.attributes)
        for scope in resource.scope_spans:
            inherited = of_resource | ({SCOPE: scope.scope.name} if scope.scope.name else {})
            for span in scope.spans:
                if _is_id(span.trace_id, 16) and _is_id(span.span_id, 8):
                    by_trace[span.trace_id.hex()].append(_span(span, inherited))
                else:
                    rejected[_BAD_IDS] += 1
    return by_trace, rejected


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


def _span(span: trace_pb2.Span, inherited: dict[str, Any]) -> Span:
    attributes = inherited | _attributes(span.attributes)
    has_parent = _is_id(span.parent_span_id, 8) and attributes.get(_AS_ROOT) is not True
    body: Span = {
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
        body["links"] = [{"trace_id": to.trace_id.hex(), "span_id": to.span_id.hex()} for to in span.links]
    return body


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return without_credentials({pair.key: _value(pair.value) for pair in pairs})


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
