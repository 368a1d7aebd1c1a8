"""Writing and reading traces. A trace belongs to the experiment under which it is stored."""

import json
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select

from evalfleet_core.model.results import Span, Trace
from evalfleet_registry.store.db.database import first_page
from evalfleet_registry.store.schema import traces
from evalfleet_registry.store.traces import codec

_SPANS = select(traces.c.trace_id, traces.c.spans).where(
    traces.c.experiment_key == bindparam("key"), traces.c.trace_id.in_(bindparam("trace_ids", expanding=True))
)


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


def page(conn: Connection, experiment_key: int, after: str, limit: int) -> tuple[list[Trace], str | None]:
    """Return the traces past an id, and the id to go on from. Large traces make a short page."""
    c = traces.c
    query = select(c.trace_id, codec.JSON_BYTES).where(c.experiment_key == experiment_key)
    chosen, last = first_page(conn, query.where(c.trace_id > after).order_by(c.trace_id), limit)
    spans = read(conn, experiment_key, chosen)
    return [{"trace_id": one, "spans": in_order(spans[one])} for one in chosen if one in spans], last


def in_order(spans: str) -> list[Span]:
    """Parse what `read` gave, and sort it by start."""
    return sorted(json.loads(spans), key=place)


def place(span: Span) -> tuple[int, str]:
    return span["start_ns"], span["span_id"]
