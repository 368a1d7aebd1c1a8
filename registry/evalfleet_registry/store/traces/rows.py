"""Traces. A trace belongs to the experiment under which it is stored."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, Row, and_, bindparam, func, or_, select

from evalfleet_core.model.results import Span, Trace
from evalfleet_core.model.working import Commit
from evalfleet_registry.refusals import Invalid
from evalfleet_registry.store.schema import traces

_SPANS = select(traces.c.trace_id, traces.c.spans).where(
    traces.c.experiment_key == bindparam("key"),
    traces.c.trace_id.in_(bindparam("trace_ids", expanding=True)),
)
_FAILED_SPAN = '"status":"error","attributes":'
"""Quotes within a JSON string are escaped, so no text of a user's can pass for this."""
_TRACES_PER_FETCH = 20
_PAGE_BYTES = 8_000_000

Sort = Literal["started_at_desc", "started_at_asc", "duration_desc", "cost_desc", "errors_desc"]
_RANKS: dict[Sort, ColumnElement[Any]] = {
    "started_at_desc": -traces.c.started_at,
    "started_at_asc": traces.c.started_at,
    "duration_desc": -traces.c.duration_s,
    "cost_desc": -traces.c.cost_usd,
    "errors_desc": traces.c.error_count * -1.0,
}


def row_of(experiment_key: int, commit: Commit) -> dict[str, Any]:
    """Only the root, which a worker sends last, is decoded."""
    spans = f"[{','.join(body for _, body in commit['spans'])}]"
    try:
        root = json.loads(commit["spans"][-1][1])
        started_at, duration_s = root["start_ns"] / 1e9, (root["end_ns"] - root["start_ns"]) / 1e9
    except (LookupError, ValueError, TypeError, OverflowError):
        raise Invalid("A result's spans must end with its root span.") from None
    return {
        "experiment_key": experiment_key,
        "trace_id": commit["trace_id"],
        "started_at": started_at,
        "duration_s": duration_s,
        "cost_usd": commit["marks"]["usage"]["cost_usd"] or 0,
        "error_count": spans.count(_FAILED_SPAN),
        "spans": spans,
    }


def read(conn: Connection, experiment_key: int, trace_ids: Sequence[str]) -> dict[str, str]:
    """Each trace's list of spans, as the JSON text that it was stored as."""
    return dict(conn.execute(_SPANS, {"key": experiment_key, "trace_ids": trace_ids}).all())


def started_within(start_s: float | None, stop_s: float | None) -> list[ColumnElement[bool]]:
    since = [] if start_s is None else [traces.c.started_at >= start_s]
    return since if stop_s is None else [*since, traces.c.started_at < stop_s]


def ranked(
    conn: Connection,
    experiment_key: int,
    where: Sequence[ColumnElement[bool]],
    sort: Sort,
    after: tuple[float, str] | None,
    limit: int,
) -> list[Row[Any]]:
    """The `rank` and `trace_id` of the traces that follow the pair `after`."""
    rank, trace_id = _RANKS[sort], traces.c.trace_id
    query = select(rank.label("rank"), trace_id).where(traces.c.experiment_key == experiment_key, *where)
    if after:
        query = query.where(or_(rank > after[0], and_(rank == after[0], trace_id > after[1])))
    return list(conn.execute(query.order_by(rank, trace_id).limit(limit)))


def stream(conn: Connection, experiment_key: int, *where: ColumnElement[bool]) -> Iterator[Trace]:
    """In no particular order, and in flat memory."""
    query = select(traces.c.trace_id, traces.c.spans).where(traces.c.experiment_key == experiment_key, *where)
    with conn.execute(query.execution_options(yield_per=_TRACES_PER_FETCH)) as rows:
        for trace_id, spans in rows:
            yield {"trace_id": trace_id, "spans": json.loads(spans)}


def page(conn: Connection, experiment_key: int, after: str, limit: int) -> tuple[list[Trace], str | None]:
    """The traces past an id, and the id to go on from. Large traces make a short page."""
    c = traces.c
    query = select(c.trace_id, func.length(c.spans)).where(c.experiment_key == experiment_key)
    sizes = conn.execute(query.where(c.trace_id > after).order_by(c.trace_id).limit(limit + 1)).all()
    chosen: list[str] = []
    room = _PAGE_BYTES
    for trace_id, size in sizes[:limit]:
        if room > 0:
            chosen.append(trace_id)
            room -= size
    spans = read(conn, experiment_key, chosen)
    found: list[Trace] = [
        {"trace_id": trace_id, "spans": in_order(spans[trace_id])} for trace_id in chosen if trace_id in spans
    ]
    return found, chosen[-1] if len(sizes) > len(chosen) else None


def in_order(stored: str) -> list[Span]:
    return sorted(json.loads(stored), key=place)


def place(span: Span) -> tuple[int, str]:
    return span["start_ns"], span["span_id"]
