"""Reading an experiment's traces as the Atlan protocol asks for them: by when they started, and in a sort."""

from collections.abc import Callable, Iterator

from sqlalchemy import Connection

from evalfleet_registry.store import schema
from evalfleet_registry.store.artifacts import Item
from evalfleet_registry.store.traces import rows as traces
from evalfleet_registry.store.traces.facts import TraceFacts

Period = tuple[int | None, int | None]
"""The Unix seconds from which and before which a trace started."""
Rank = tuple[float, str]
"""A trace's place in a sort, which its id completes."""


def started_within(conn: Connection, experiment_key: int, period: Period) -> Iterator[TraceFacts]:
    for trace in traces.stream(conn, experiment_key, *traces.started_within(*period)):
        yield TraceFacts(trace["spans"])


def page(
    conn: Connection,
    experiment_key: int,
    period: Period,
    sort: traces.Sort,
    after: Rank | None,
    limit: int,
    summarize: Callable[[str, TraceFacts], Item],
) -> tuple[list[Item], Rank | None]:
    """Summarize the traces past a rank, holding few of them at once, and return the rank to go on from."""
    ranked = traces.ranked(conn, experiment_key, traces.started_within(*period), sort, after, limit + 1)
    ids = [row.trace_id for row in ranked[:limit]]
    last = (ranked[limit - 1].rank, ids[-1]) if len(ranked) > limit else None
    stored = traces.stream(conn, experiment_key, schema.traces.c.trace_id.in_(ids))
    found = {trace["trace_id"]: summarize(trace["trace_id"], TraceFacts(trace["spans"])) for trace in stored}
    return [found[trace_id] for trace_id in ids if trace_id in found], last
