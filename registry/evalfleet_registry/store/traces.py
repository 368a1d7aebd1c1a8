"""Traces. A trace belongs to the experiment under which it is stored."""

import json
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, select

from evalfleet import _wire as wire
from evalfleet_registry.refusals import Invalid
from evalfleet_registry.store.schema import traces

_SPANS = select(traces.c.trace_id, traces.c.spans).where(
    traces.c.experiment_key == bindparam("key"),
    traces.c.trace_id.in_(bindparam("trace_ids", expanding=True)),
)
_FAILED_SPAN = '"status":"error","attributes":'
"""Quotes within a JSON string are escaped, so no text of a user's can pass for this."""


def row_of(experiment_key: int, commit: wire.Commit) -> dict[str, Any]:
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
