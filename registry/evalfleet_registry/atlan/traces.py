"""Reading an experiment's traces and spans."""

import base64
import json
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Response
from pydantic import Field, FiniteFloat, StringConstraints, TypeAdapter
from sqlalchemy import Connection

from evalfleet_core.model.results import Span
from evalfleet_registry.api.reading import PageSize
from evalfleet_registry.atlan import traces_views as views
from evalfleet_registry.atlan.pages import DEFAULT_LIMIT, MAX_LIMIT
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import NotFound, Refusal
from evalfleet_registry.store import schema
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling import prune
from evalfleet_registry.store.traces import rows as traces
from evalfleet_registry.store.traces.facts import TraceFacts

router = APIRouter(tags=["traces"])

_TRACES = "/eval/v1/experiments/{experiment_id}/traces"
_ACCESS = {"allow_user_filter": False, "audience": "all", "basis": "member", "slice": "full"}

Position = TypeVar("Position")
Seconds = Annotated[int, Field(ge=0, le=2**40)]
PageLimit = Annotated[int, Query(ge=1, description=f"At most {MAX_LIMIT} are given.")]
_Id = Annotated[str, StringConstraints(pattern=r"^[ -~]*$")]
_AFTER_TRACE = TypeAdapter(tuple[traces.Sort, FiniteFloat, _Id])
_AFTER_SPAN = TypeAdapter(tuple[int, str])


@router.get(_TRACES)
def list_traces(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    start_time_unix_seconds: Seconds | None = None,
    end_time_unix_seconds: Seconds | None = None,
    limit: PageLimit = DEFAULT_LIMIT,
    cursor: str = "",
    sort: traces.Sort = "started_at_desc",
) -> Response:
    """The traces that started within the window, which includes the whole of its last second."""
    limit, after = min(limit, MAX_LIMIT), _position(cursor, _AFTER_TRACE)
    if after and after[0] != sort:
        raise Refusal(f"The cursor belongs to sort={after[0]}.")
    stop_s = None if end_time_unix_seconds is None else end_time_unix_seconds + 1
    window = traces.started_within(start_time_unix_seconds, stop_s)
    with store.read() as conn:
        key = experiments.get(conn, experiment_id, workspace).key
        ranked = traces.ranked(conn, key, window, sort, after and after[1:], limit + 1)
        ids = [row.trace_id for row in ranked[:limit]]
        summaries = {
            trace["trace_id"]: views.summary(trace["trace_id"], TraceFacts(trace["spans"]), workspace)
            for trace in traces.stream(conn, key, schema.traces.c.trace_id.in_(ids))
        }
    page = _page(limit, [sort, *ranked[limit - 1]] if len(ranked) > limit else None)
    items = [summaries[trace_id] for trace_id in ids if trace_id in summaries]
    return json_response({"items": items, "page": page, "access": _ACCESS})


@router.get(_TRACES + "/{trace_id}")
def describe_trace(store: Store, workspace: Workspace, experiment_id: str, trace_id: str) -> Response:
    with store.read() as conn:
        trace = TraceFacts(_spans(conn, workspace, experiment_id, trace_id))
    spans = f"{_TRACES.format(experiment_id=experiment_id)}/{trace_id}/spans"
    links = {"spans": spans, "logs": f"{spans}?fields=core,events", "timeline": f"{spans}?fields=core"}
    io = views.io(trace.root) if trace.root else {}
    return json_response(views.summary(trace_id.lower(), trace, workspace) | io | {"links": links})


@router.get(_TRACES + "/{trace_id}/spans")
def list_spans(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    trace_id: str,
    limit: PageLimit = DEFAULT_LIMIT,
    cursor: str = "",
    fields: Annotated[str, Query(description=f"Any of {', '.join(views.FIELDS)}, by commas.")] = "core,io",
) -> Response:
    """A trace's spans, in the order in which they started."""
    limit, after = min(limit, MAX_LIMIT), _position(cursor, _AFTER_SPAN)
    groups = {name.strip() for name in fields.split(",") if name.strip()}
    if unknown := groups - views.FIELDS.keys():
        raise Refusal(f"`fields` takes {', '.join(views.FIELDS)}, and not {min(unknown)!r}.")
    with store.read() as conn:
        spans = _spans(conn, workspace, experiment_id, trace_id)
    rest = [span for span in spans if after is None or traces.place(span) > after]
    items = [views.span(trace_id.lower(), span, groups) for span in rest[:limit]]
    page = _page(limit, traces.place(rest[limit - 1]) if len(rest) > limit else None)
    return json_response({"items": items, "page": page})


@router.get("/fleet/v1/experiments/{experiment_id}/traces")
def list_whole_traces(
    store: Store, workspace: Workspace, experiment_id: str, cursor: _Id = "", limit: PageSize = 200
) -> Response:
    """Traces with all their spans, by id."""
    with store.read() as conn:
        items, last = traces.page(conn, experiments.get(conn, experiment_id, workspace).key, cursor, limit)
    return json_response({"items": items, "next_cursor": last})


def _spans(conn: Connection, workspace: str, experiment_id: str, trace_id: str) -> list[Span]:
    experiment = experiments.get(conn, experiment_id, workspace)
    stored = traces.read(conn, experiment.key, [trace_id.lower()])
    if not stored:
        prune.explain_missing_trace(experiment)
        raise NotFound(f"{experiment_id} has no trace {trace_id!r}.")
    return traces.in_order(stored[trace_id.lower()])


def _page(limit: int, last: object) -> dict[str, Any]:
    cursor = None if last is None else base64.urlsafe_b64encode(json.dumps(last).encode()).decode()
    return {"limit": limit, "next_cursor": cursor}


def _position(cursor: str, shape: TypeAdapter[Position]) -> Position | None:
    try:
        return shape.validate_json(base64.urlsafe_b64decode(cursor)) if cursor else None
    except ValueError:
        raise Refusal("The cursor is not one that this route gave.") from None
