"""Writing and reading traces. A trace belongs to the experiment under which it is stored."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, bindparam, or_, select

from evalfleet_core.model.results import Span, Trace
from evalfleet_registry.store.db.database import first_page
from evalfleet_registry.store.schema import traces
from evalfleet_registry.store.traces import codec

_SPANS = select(traces.c.trace_id, traces.c.spans).where(
    traces.c.experiment_key == bindparam("key"),
    traces.c.trace_id.in_(bindparam("trace_ids", expanding=True)),
)
_TRACES_PER_FETCH = 20

Sort = Literal["started_at_desc", "started_at_asc", "duration_desc", "cost_desc", "errors_desc"]
_RANKS: dict[Sort, ColumnElement[Any]] = {
    "started_at_desc": -traces.c.started_at,
    "started_at_asc": traces.c.started_at,
    "duration_desc": -traces.c.duration_s,
    "cost_desc": -traces.c.cost_usd,
    "errors_desc": traces.c.error_count * -1.0,
}


class Ranked(NamedTuple):
    """A trace's place in a sorted list."""

    rank: float
    trace_id: str


def row(
    experiment_key: int, trace_id: str, trace: codec.Encoded, start_ns: int, duration_ns: int, cost_usd: float
) -> dict[str, object]:
    """Return the values that store a trace."""
    return {
        "experiment_key": experiment_key,
        "trace_id": trace_id,
        "started_at": start_ns / 1e9,
        "duration_s": duration_ns / 1e9,
        "cost_usd": cost_usd,
        "error_count": sum(span["status"] == "error" for span in trace.spans),
        "spans": trace.stored,
    }


def read(conn: Connection, experiment_key: int, trace_ids: Sequence[str]) -> dict[str, str]:
    """Return each trace's spans as the text of a JSON array, by trace id."""
    found = conn.execute(_SPANS, {"key": experiment_key, "trace_ids": trace_ids})
    return {trace_id: codec.as_json(stored) for trace_id, stored in found}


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
) -> list[Ranked]:
    """Return the places of the traces that follow the place `after`."""
    rank, trace_id = _RANKS[sort], traces.c.trace_id
    query = select(rank, trace_id).where(traces.c.experiment_key == experiment_key, *where)
    if after:
        query = query.where(or_(rank > after[0], and_(rank == after[0], trace_id > after[1])))
    return list(map(Ranked._make, conn.execute(query.order_by(rank, trace_id).limit(limit))))


def stream(conn: Connection, experiment_key: int, *where: ColumnElement[bool]) -> Iterator[Trace]:
    """Yield the traces in no particular order, and in flat memory."""
    query = select(traces.c.trace_id, traces.c.spans).where(traces.c.experiment_key == experiment_key, *where)
    with conn.execute(query.execution_options(yield_per=_TRACES_PER_FETCH)) as rows:
        for trace_id, spans in rows:
            yield {"trace_id": trace_id, "spans": codec.decode(spans)}


def page(conn: Connection, experiment_key: int, after: str, limit: int) -> tuple[list[Trace], str | None]:
    """Return the traces past an id, and the id to go on from. Large traces make a short page."""
    c = traces.c
    query = select(c.trace_id, codec.JSON_BYTES).where(c.experiment_key == experiment_key)
    chosen, last = first_page(conn, query.where(c.trace_id > after).order_by(c.trace_id), limit)
    spans = read(conn, experiment_key, chosen)
    found: list[Trace] = [
        {"trace_id": trace_id, "spans": in_order(spans[trace_id])} for trace_id in chosen if trace_id in spans
    ]
    return found, last


def in_order(spans: str) -> list[Span]:
    """Parse what `read` gave, and sort it by start."""
    return sorted(json.loads(spans), key=place)


def place(span: Span) -> tuple[int, str]:
    return span["start_ns"], span["span_id"]
