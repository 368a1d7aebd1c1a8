"""The routes for an experiment's traces and spans, and the form in which the Atlan protocol answers them."""

import base64
import json
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Response
from pydantic import Field, FiniteFloat, StringConstraints, TypeAdapter

from evalfleet_core.base.values import storable, to_json
from evalfleet_core.model.results import Span
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces import messages, model_calls
from evalfleet_registry.api.reading import PageSize
from evalfleet_registry.atlan.protocol import DEFAULT_LIMIT, MAX_LIMIT
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.http.streaming import streamed
from evalfleet_registry.refusals import NotFound, Refusal
from evalfleet_registry.store.artifacts import Object
from evalfleet_registry.store.db.database import Connection
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.outside import traces as outside
from evalfleet_registry.store.scheduling import prune
from evalfleet_registry.store.traces import facts
from evalfleet_registry.store.traces import rows as traces
from evalfleet_registry.store.traces.codec import StoredTrace
from evalfleet_registry.store.traces.facts import TraceFacts, number, text

router = APIRouter(tags=["traces"])

_TRACES = "/eval/v1/experiments/{experiment_id}/traces"
_ACCESS = {"allow_user_filter": False, "audience": "all", "basis": "member", "slice": "full"}

Position = TypeVar("Position")
Seconds = Annotated[int, Field(ge=0, le=2**40)]
PageLimit = Annotated[int, Query(ge=1, description=f"At most {MAX_LIMIT} are given.")]
_Id = Annotated[str, StringConstraints(pattern=r"^[ -~]*$")]
_AFTER_TRACE = TypeAdapter(tuple[outside.Sort, FiniteFloat, _Id])
_AFTER_SPAN = TypeAdapter(tuple[int, str])
_METADATA = "atlan.metadata."
_SERVICE = "service.name"
_RUN_STATUS = {"error": "error", "ok": "completed", "unset": "completed"}
_FIELDS = ("core", "io", "metadata", "attributes", "events", "usage", "cost", "error")
"""The groups of a span's fields that a request can ask for."""
_WITH_VALUES = {"io", "metadata", "attributes", "events"}


@router.get(_TRACES)
def list_traces(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    start_time_unix_seconds: Seconds | None = None,
    end_time_unix_seconds: Seconds | None = None,
    limit: PageLimit = DEFAULT_LIMIT,
    cursor: str = "",
    sort: outside.Sort = "started_at_desc",
) -> Response:
    """List the traces that started within the window, which includes the whole of its last second."""
    limit, after = min(limit, MAX_LIMIT), _position(cursor, _AFTER_TRACE)
    if after and after[0] != sort:
        raise Refusal(f"The cursor belongs to sort={after[0]}.")
    period = start_time_unix_seconds, None if end_time_unix_seconds is None else end_time_unix_seconds + 1
    view = partial(_trace_view, workspace)
    with store.read() as conn:
        key = experiments.get(conn, experiment_id, workspace).key
        items, last = outside.page(conn, key, period, sort, after and after[1:], limit, view)
    return json_response({"items": items, "page": _page(limit, last and [sort, *last]), "access": _ACCESS})


@router.get(_TRACES + "/{trace_id}")
def describe_trace(store: Store, workspace: Workspace, experiment_id: str, trace_id: str) -> Response:
    with store.read() as conn:
        stored = _stored(conn, workspace, experiment_id, trace_id)
    trace = TraceFacts(traces.in_order(stored))
    spans = f"{_TRACES.format(experiment_id=experiment_id)}/{trace_id}/spans"
    links = {"spans": spans, "logs": f"{spans}?fields=core,events", "timeline": f"{spans}?fields=core"}
    io = _io(stored.pool.whole(trace.root)) if trace.root else {}
    return json_response(_trace_view(workspace, trace_id.lower(), trace) | io | {"links": links})


@router.get(_TRACES + "/{trace_id}/spans")
def list_spans(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    trace_id: str,
    limit: PageLimit = DEFAULT_LIMIT,
    cursor: str = "",
    fields: Annotated[str, Query(description=f"Any of {', '.join(_FIELDS)}, by commas.")] = "core,io",
) -> Response:
    """List a trace's spans, in the order in which they started."""
    limit, after = min(limit, MAX_LIMIT), _position(cursor, _AFTER_SPAN)
    groups = {name.strip() for name in fields.split(",") if name.strip()}
    if unknown := groups.difference(_FIELDS):
        raise Refusal(f"`fields` takes {', '.join(_FIELDS)}, and not {min(unknown)!r}.")
    with store.read() as conn:
        trace = _stored(conn, workspace, experiment_id, trace_id)
    rest = [span for span in traces.in_order(trace) if after is None or traces.place(span) > after]
    page = _page(limit, traces.place(rest[limit - 1]) if len(rest) > limit else None)
    shown = map(trace.pool.whole, rest[:limit]) if groups & _WITH_VALUES else rest[:limit]
    return streamed(
        _listing(([to_json(_span_view(trace_id.lower(), one, groups))] for one in shown), page=page)
    )


@router.get("/fleet/v1/experiments/{experiment_id}/traces")
def list_whole_traces(
    store: Store, workspace: Workspace, experiment_id: str, cursor: _Id = "", limit: PageSize = 200
) -> Response:
    """List traces with all their spans, by id."""
    with store.read() as conn:
        found, last = traces.page(conn, experiments.get(conn, experiment_id, workspace).key, cursor, limit)
    items = (
        chain([f'{{"trace_id":{to_json(trace_id)},"spans":'], trace.whole_json(traces.in_order(trace)), "}")
        for trace_id, trace in found.items()
    )
    return streamed(_listing(items, next_cursor=last))


def _listing(items: Iterable[Iterable[str]], **others: object) -> Iterator[str]:
    """Yield in pieces the JSON of an object with these `items`, each of which is JSON in pieces."""
    yield '{"items":['
    for index, item in enumerate(items):
        yield "," * bool(index)
        yield from item
    yield f"],{to_json(others)[1:]}"


def _stored(conn: Connection, workspace: str, experiment_id: str, trace_id: str) -> StoredTrace:
    experiment = experiments.get(conn, experiment_id, workspace)
    stored = traces.read(conn, experiment.key, [trace_id.lower()])
    if not stored:
        prune.explain_missing_trace(experiment)
        raise NotFound(f"{experiment_id} has no trace {trace_id!r}.")
    return stored[trace_id.lower()]


def _page(limit: int, last: object) -> Object:
    cursor = None if last is None else base64.urlsafe_b64encode(json.dumps(last).encode()).decode()
    return {"limit": limit, "next_cursor": cursor}


def _position(cursor: str, shape: TypeAdapter[Position]) -> Position | None:
    try:
        return shape.validate_json(base64.urlsafe_b64decode(cursor)) if cursor else None
    except ValueError:
        raise Refusal("The cursor is not one that this route gave.") from None


def _trace_view(workspace_id: str, trace_id: str, trace: TraceFacts) -> Object:
    root, calls = trace.root, trace.calls.values()
    input_tokens = sum(call.input_tokens for call in calls)
    output_tokens = sum(call.output_tokens for call in calls)
    return {
        "trace_id": trace_id,
        "workspace_id": workspace_id,
        "is_complete": root is not None,
        "trace_status": trace.status,
        "run_status": root and (text(root, "atlan.trace.status") or _RUN_STATUS[trace.status]),
        **_times(trace.start_ns, trace.end_ns, trace.duration_ns),
        "root_span_id": root and root["span_id"],
        "root_span_name": root and root["name"],
        "service_name": text(root or trace.spans[0], _SERVICE),
        "models": sorted({call.model for call in calls if call.model}),
        "providers": sorted({call.provider for call in calls if call.provider}),
        "summary": {
            "span_count": len(trace.spans),
            "error_count": trace.error_count,
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
            "total_cost_usd": trace.cost_usd,
        },
    }


def _span_view(trace_id: str, stored: Span, groups: Collection[str]) -> Object:
    """Return a span with these groups of fields. `core` holds what a span must have, so it is always given."""
    attributes, call = stored["attributes"], model_calls.model_call(stored)
    view: Object = {
        "trace_id": trace_id,
        "span_id": stored["span_id"],
        "parent_span_id": stored["parent_span_id"],
        "name": stored["name"],
        "span_kind": stored.get("kind", "internal"),
        "span_type": facts.span_type(stored),
        "span_status": stored["status"],
        **_times(stored["start_ns"], stored["end_ns"], facts.duration_ns(stored)),
        "model": text(stored, *model_calls.MODEL),
        "provider": text(stored, *model_calls.PROVIDER),
        "tool_name": facts.tool_name(stored),
        "session_id": text(stored, "session.id"),
        "service_name": text(stored, _SERVICE),
        "score_name": text(stored, attrs.SCORE_NAME),
        "score_value": number(stored, attrs.SCORE_VALUE),
        "scorer_id": text(stored, attrs.SCORER_ID),
        "scorer_version": facts.scorer_version(stored),
    }
    if "io" in groups:
        view |= _io(stored)
    if "metadata" in groups:
        keys = [key for key in attributes if key.startswith(_METADATA)]
        view["metadata"] = {key.removeprefix(_METADATA): attributes[key] for key in keys}
    if "attributes" in groups:
        view["attributes"] = attributes
    if "events" in groups:
        view["events"] = stored.get("events", [])
    if "usage" in groups and call:
        view["usage"] = {
            "input_tokens": call.input_tokens,
            "output_tokens": call.output_tokens,
            "total_tokens": call.input_tokens + call.output_tokens,
            "cache_read_tokens": call.cached_tokens,
            "cache_write_tokens": call.cache_write_tokens,
        }
    if "cost" in groups and call and call.cost_usd is not None:
        view["cost"] = {
            "input_cost_usd": number(stored, "gen_ai.usage.input_cost", "llm.cost.prompt") or 0,
            "output_cost_usd": number(stored, "gen_ai.usage.output_cost", "llm.cost.completion") or 0,
            "total_cost_usd": call.cost_usd,
        }
    if "error" in groups:
        view["status_message"] = stored.get("status_message")
    return {key: value for key, value in view.items() if value is not None}


def _times(start_ns: int, end_ns: int, duration_ns: int) -> Object:
    return {
        "started_at_unix_seconds": start_ns // 10**9,
        "ended_at_unix_seconds": end_ns // 10**9,
        "duration_ms": round(duration_ns / 1e6),
    }


def _io(stored: Span) -> Object:
    attributes = stored["attributes"]
    return {
        side: next((_decoded(attributes[key]) for key in keys if key in attributes), None)
        for side, keys in (("input", attrs.INPUTS), ("output", attrs.OUTPUTS))
    }


def _decoded(payload: Any) -> Any:
    """Decode an object or a list, which was written as JSON text. Any other text may be the user's, and stays."""
    if (value := messages.decoded(payload)) is payload:
        return payload
    stored = storable(value, sys.maxsize)
    return payload if stored.truncated else stored.value
