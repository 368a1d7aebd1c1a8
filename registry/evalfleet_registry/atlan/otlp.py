"""Span ingestion over OTLP/HTTP."""

from collections import defaultdict
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from evalfleet_core.model.results import Span
from evalfleet_registry.atlan import otlp_spans
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.refusals import Refusal
from evalfleet_registry.store.traces import intake

router = APIRouter(tags=["traces"])

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_CONTENT = {
    _PROTOBUF: {"schema": {"type": "string", "format": "binary"}},
    _JSON: {"schema": {"type": "object"}},
}
_REASONS_GIVEN = 5


class UnsupportedContentType(Refusal):
    status = 415
    code = "unsupported_content_type"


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
        raise UnsupportedContentType(f"Send spans as {_PROTOBUF} or as {_JSON}.")
    export = otlp_spans.from_json(body) if media_type == _JSON else otlp_spans.from_protobuf(body)
    by_trace: dict[str, list[Span]] = defaultdict(list)
    rejected = intake.Rejections()
    for found in otlp_spans.spans(export):
        if found:
            by_trace[found[0]].append(found[1])
        else:
            rejected["A span needs a trace id of 16 bytes and a span id of 8, neither all zeros."] += 1
    with store.write() as conn:
        rejected += intake.store(conn, workspace, by_trace)
    answer = ExportTraceServiceResponse()
    if rejected:
        answer.partial_success.rejected_spans = rejected.total()
        answer.partial_success.error_message = " ".join(
            why for why, _ in rejected.most_common(_REASONS_GIVEN)
        )
    content = (
        json_format.MessageToJson(answer, indent=None) if media_type == _JSON else answer.SerializeToString()
    )
    return Response(content, media_type=media_type)
