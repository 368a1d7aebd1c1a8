"""Reading traces. A trace belongs to the experiment under which its spans are stored."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select

from evalfleet_registry.store.schema import spans

_OF_TRACES = select(spans.c.trace_id, spans.c.body).where(
    spans.c.experiment_key == bindparam("key"), spans.c.trace_id.in_(bindparam("trace_ids", expanding=True))
)


def read(conn: Connection, experiment_key: int, trace_ids: Sequence[str]) -> dict[str, list[str]]:
    """Each trace's spans, as the JSON text that they were stored as."""
    found: dict[str, list[str]] = {}
    for trace_id, body in conn.execute(_OF_TRACES, {"key": experiment_key, "trace_ids": trace_ids}).all():
        found.setdefault(trace_id, []).append(body)
    return found
