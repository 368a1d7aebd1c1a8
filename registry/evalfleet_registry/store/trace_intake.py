"""Merging an outside client's spans into their traces, which may arrive in any order and any number of times."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, select

from evalfleet import _spans
from evalfleet import _wire as wire
from evalfleet._values import to_json
from evalfleet_registry.store import schema, traces
from evalfleet_registry.store.database import upsert
from evalfleet_registry.store.schema import experiments
from evalfleet_registry.store.trace_facts import TraceFacts, text

MAX_TRACE_SPANS = 20_000
MAX_TRACE_BYTES = 64_000_000

Rejections = Counter[str]
"""How many spans were not stored, by reason."""


def store(conn: Connection, workspace_id: str, by_trace: Mapping[str, Sequence[wire.Span]]) -> Rejections:
    """A span that names no experiment follows the others of its trace. One that is already stored is no fault."""
    rejected = Rejections()
    by_experiment: dict[str, dict[str, list[wire.Span]]] = defaultdict(lambda: defaultdict(list))
    for trace_id, spans in by_trace.items():
        named = [text(span, _spans.EXPERIMENT_ID) for span in spans]
        usual = next(filter(None, named), None) or _holder(conn, workspace_id, trace_id)
        if usual is None:
            rejected[f"No span of the trace has the attribute {_spans.EXPERIMENT_ID}."] += len(spans)
            continue
        for span, experiment_id in zip(spans, named, strict=True):
            by_experiment[experiment_id or usual][trace_id].append(span)
    # Locked in one order, so that two requests cannot wait for each other.
    for experiment_id in sorted(by_experiment):
        experiment = _lock(conn, workspace_id, experiment_id)
        for trace_id, spans in by_experiment[experiment_id].items():
            if experiment is None:
                rejected[f"There is no experiment {experiment_id[:80]!r} in {workspace_id}."] += len(spans)
            else:
                rejected.update(_merge(conn, experiment, trace_id, spans))
    return rejected


def _holder(conn: Connection, workspace_id: str, trace_id: str) -> str | None:
    c, t = experiments.c, schema.traces.c
    holds = select(t.trace_id).where(t.experiment_key == c.key, t.trace_id == trace_id).exists()
    is_open = (c.status == "running", c.driver == "outside", c.workspace_id == workspace_id)
    return conn.scalar(select(c.id).where(*is_open, holds).order_by(c.key).limit(1))


def _lock(conn: Connection, workspace_id: str, experiment_id: str) -> Row[Any] | None:
    """The experiment's lock keeps two merges apart, and either from its finalizing."""
    if not experiment_id.isprintable():
        return None
    c = experiments.c
    query = select(c.key, c.id, c.status, c.driver, c.archived)
    query = query.where(c.id == experiment_id, c.workspace_id == workspace_id)
    return conn.execute(query.with_for_update()).first()


def _merge(conn: Connection, experiment: Row[Any], trace_id: str, spans: Sequence[wire.Span]) -> Rejections:
    stored_text = traces.read(conn, experiment.key, [trace_id]).get(trace_id, "[]")
    merged: dict[str, wire.Span] = {span["span_id"]: span for span in json.loads(stored_text)}
    stored, size, closed = len(merged), len(stored_text), _why_closed(experiment)
    rejected = Rejections()
    for span in spans:
        if span["span_id"] in merged:
            continue
        if closed:
            rejected[closed] += 1
        elif len(merged) >= MAX_TRACE_SPANS:
            rejected[f"A trace holds at most {MAX_TRACE_SPANS:,} spans."] += 1
        elif (grown := size + len(to_json(span))) > MAX_TRACE_BYTES:
            rejected[f"A trace holds at most {MAX_TRACE_BYTES // 10**6} MB."] += 1
        else:
            merged[span["span_id"]], size = span, grown
    if len(merged) > stored:
        _write(conn, experiment.key, trace_id, TraceFacts(list(merged.values())))
    return rejected


def _why_closed(experiment: Row[Any]) -> str | None:
    if experiment.driver != "outside":
        return f"{experiment.id} is run by evalfleet, which stores each trace with its result."
    if experiment.status != "running" or experiment.archived:
        state = "archived" if experiment.archived else experiment.status
        return f"{experiment.id} is {state}, and can no longer change."
    return None


def _write(conn: Connection, experiment_key: int, trace_id: str, trace: TraceFacts) -> None:
    values = {
        "started_at": trace.start_ns / 1e9,
        "duration_s": trace.duration_ns / 1e9,
        "cost_usd": trace.cost_usd,
        "error_count": trace.error_count,
        "spans": to_json(trace.spans),
    }
    insert = upsert(conn, schema.traces).values(experiment_key=experiment_key, trace_id=trace_id, **values)
    changes = {name: insert.excluded[name] for name in values}
    conn.execute(insert.on_conflict_do_update(index_elements=["experiment_key", "trace_id"], set_=changes))
