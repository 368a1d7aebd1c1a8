"""Reading an experiment's traces as the Atlan protocol asks for them: by when they started, and in a sort."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, and_, or_, select

from evalfleet_registry.store.artifacts import Item
from evalfleet_registry.store.schema import traces
from evalfleet_registry.store.traces import codec
from evalfleet_registry.store.traces.facts import TraceFacts
from evalfleet_registry.store.traces.rows import decoded

Period = tuple[int | None, int | None]
"""The Unix seconds from which and before which a trace started."""
Rank = tuple[float, str]
"""A trace's place in a sort, which its id completes."""
Sort = Literal["started_at_desc", "started_at_asc", "duration_desc", "cost_desc", "errors_desc"]
_RANKS: dict[Sort, ColumnElement[Any]] = {
    "started_at_desc": -traces.c.started_at,
    "started_at_asc": traces.c.started_at,
    "duration_desc": -traces.c.duration_s,
    "cost_desc": -traces.c.cost_usd,
    "errors_desc": traces.c.error_count * -1.0,
}
_TRACES_PER_FETCH = 20


def started_within(conn: Connection, experiment_key: int, period: Period) -> Iterator[TraceFacts]:
    return (trace for _, trace in _stream(conn, experiment_key, *_within(period)))


def page(
    conn: Connection,
    experiment_key: int,
    period: Period,
    sort: Sort,
    after: Rank | None,
    limit: int,
    summarize: Callable[[str, TraceFacts], Item],
) -> tuple[list[Item], Rank | None]:
    """Summarize the traces past a rank, holding few of them at once, and return the rank to go on from."""
    rank, trace_id = _RANKS[sort], traces.c.trace_id
    query = select(rank, trace_id).where(traces.c.experiment_key == experiment_key, *_within(period))
    if after:
        query = query.where(or_(rank > after[0], and_(rank == after[0], trace_id > after[1])))
    ranks = conn.execute(query.order_by(rank, trace_id).limit(limit + 1)).all()
    ids = [row.trace_id for row in ranks[:limit]]
    found = {one: summarize(one, trace) for one, trace in _stream(conn, experiment_key, trace_id.in_(ids))}
    last = tuple(ranks[limit - 1]) if len(ranks) > limit else None
    return [found[one] for one in ids if one in found], last


def _within(period: Period) -> list[ColumnElement[bool]]:
    start_s, stop_s = period
    since = [] if start_s is None else [traces.c.started_at >= start_s]
    return since if stop_s is None else [*since, traces.c.started_at < stop_s]


def _stream(conn: Connection, key: int, *where: ColumnElement[bool]) -> Iterator[tuple[str, TraceFacts]]:
    """Yield an experiment's traces with their ids, in no particular order, and in flat memory."""
    query = codec.STORED.where(traces.c.experiment_key == key, *where)
    with conn.execute(query.execution_options(yield_per=_TRACES_PER_FETCH)) as rows:
        for trace_id, trace in decoded(rows):
            yield trace_id, TraceFacts(trace.pooled_spans())
