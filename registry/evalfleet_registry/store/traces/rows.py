"""Writing and reading traces. A trace belongs to the experiment under which it is stored."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from evalfleet_core.model.results import Span
from evalfleet_registry.store.db.database import first_page
from evalfleet_registry.store.schema import traces
from evalfleet_registry.store.traces import codec
from evalfleet_registry.store.traces.codec import StoredTrace

log = logging.getLogger(__name__)

_STORED = codec.STORED.where(
    traces.c.experiment_key == bindparam("key"), traces.c.trace_id.in_(bindparam("trace_ids", expanding=True))
)


def row(
    experiment_key: int,
    trace_id: str,
    trace: codec.Encoded,
    start_ns: int,
    duration_ns: int,
    cost_usd: float,
    result_number: int | None = None,
) -> dict[str, object]:
    """Return the values that store a trace."""
    return {
        "experiment_key": experiment_key,
        "trace_id": trace_id,
        "started_at": start_ns / 1e9,
        "duration_s": duration_ns / 1e9,
        "cost_usd": cost_usd,
        "error_count": sum(span["status"] == "error" for span in trace.spans),
        **trace.columns(result_number),
    }


def read(conn: Connection, experiment_key: int, trace_ids: Sequence[str]) -> dict[str, StoredTrace]:
    """Return those of the traces that are there and can be read, by id."""
    return dict(decoded(conn.execute(_STORED, {"key": experiment_key, "trace_ids": trace_ids})))


def decoded(rows: Iterable[Row[Any]]) -> Iterator[tuple[str, StoredTrace]]:
    """Yield the id and the trace of each row of `codec.STORED`. A damaged trace is as good as none."""
    for stored in rows:
        try:
            yield stored.trace_id, codec.decode(stored)
        except ValueError as error:
            log.warning("The stored trace %s is damaged: %s", stored.trace_id, error)


def page(
    conn: Connection, experiment_key: int, after: str, limit: int
) -> tuple[dict[str, StoredTrace], str | None]:
    """Return the traces past an id, in order, and the id to go on from. Large traces make a short page."""
    c = traces.c
    query = select(c.trace_id, codec.WHOLE_BYTES).where(c.experiment_key == experiment_key)
    chosen, last = first_page(conn, query.where(c.trace_id > after).order_by(c.trace_id), limit)
    found = read(conn, experiment_key, chosen)
    return {one: found[one] for one in chosen if one in found}, last


def in_order(trace: StoredTrace) -> list[Span]:
    """Return a trace's pooled spans, sorted by start."""
    return sorted(trace.pooled_spans(), key=place)


def place(span: Span) -> tuple[int, str]:
    return span["start_ns"], span["span_id"]
