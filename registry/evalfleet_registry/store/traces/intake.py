"""Merging an outside harness's spans into their traces, which may arrive in any order and any number of times."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, insert, select, update

from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Span
from evalfleet_core.traces import attributes as attrs
from evalfleet_registry.store import schema
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import experiments
from evalfleet_registry.store.traces import codec
from evalfleet_registry.store.traces import rows as traces
from evalfleet_registry.store.traces.facts import TraceFacts, text

MAX_TRACE_SPANS = 20_000
MAX_TRACE_BYTES = 64_000_000

Rejections = Counter[str]
"""How many spans were not stored, by reason."""


def store(conn: Connection, workspace_id: str, by_trace: Mapping[str, Sequence[Span]]) -> Rejections:
    """Store the spans that are new. One that names no experiment follows the others of its trace."""
    rejected = Rejections()
    named = {one: [text(span, attrs.EXPERIMENT_ID) for span in spans] for one, spans in by_trace.items()}
    holders = _holders(conn, workspace_id, [trace_id for trace_id, ids in named.items() if not any(ids)])
    by_experiment: dict[str, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
    for trace_id, spans in by_trace.items():
        usual = next(filter(None, named[trace_id]), holders.get(trace_id))
        if usual is None:
            rejected[f"No span of the trace has the attribute {attrs.EXPERIMENT_ID}."] += len(spans)
            continue
        for span, experiment_id in zip(spans, named[trace_id], strict=True):
            by_experiment[experiment_id or usual][trace_id].append(span)
    # The lock keeps two merges apart, and either from the experiment's end. One order rules out a deadlock.
    for experiment_id, arrived in sorted(by_experiment.items()):
        locked = select(experiments).filter_by(id=experiment_id, workspace_id=workspace_id).with_for_update()
        if experiment_id.isprintable() and (row := conn.execute(locked).first()):
            _add(conn, ExperimentRow.of(row), arrived, rejected)
        else:
            count = sum(map(len, arrived.values()))
            rejected[f"There is no experiment {experiment_id[:80]!r} in {workspace_id}."] += count
    return rejected


def _holders(conn: Connection, workspace_id: str, trace_ids: list[str]) -> dict[str, str]:
    """Return the running outside experiment that has each trace, where one does."""
    if not trace_ids:
        return {}
    c, t = experiments.c, schema.traces.c
    is_open = (c.status == "running", c.driver == "outside", c.workspace_id == workspace_id)
    query = select(t.trace_id, c.id).where(*is_open, t.experiment_key == c.key, t.trace_id.in_(trace_ids))
    return dict(conn.execute(query.order_by(c.key)).all())


def _add(
    conn: Connection, experiment: ExperimentRow, arrived: Mapping[str, Sequence[Span]], rejected: Rejections
) -> None:
    """Add the spans. Stored traces may be large, so each is rewritten by itself, while new ones go in together."""
    t, closed = schema.traces.c, _why_closed(experiment)
    own = t.experiment_key == experiment.key
    known = set(conn.scalars(select(t.trace_id).where(own, t.trace_id.in_(arrived))))
    new = []
    for trace_id, spans in arrived.items():
        stored = traces.read(conn, experiment.key, [trace_id]) if trace_id in known else {}
        if not (merged := _merged(stored.get(trace_id), spans, closed, rejected)):
            continue
        facts, trace = TraceFacts(merged), codec.encode(merged)
        row = traces.row(experiment.key, trace_id, trace, facts.start_ns, facts.duration_ns, facts.cost_usd)
        if trace_id in known:
            conn.execute(update(schema.traces).where(own, t.trace_id == trace_id).values(row))
        else:
            new.append(row)
    if new:
        conn.execute(insert(schema.traces), new)


def _merged(
    trace: codec.StoredTrace | None, spans: Sequence[Span], closed: str | None, rejected: Rejections
) -> list[Span]:
    """Return the stored spans with those that may join them, or no spans if none may."""
    trace = trace or codec.StoredTrace.empty()
    merged = {span["span_id"]: span for span in trace.pooled_spans()}
    stored, size = len(merged), trace.text_bytes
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
    return list(merged.values()) if len(merged) > stored else []


def _why_closed(experiment: ExperimentRow) -> str | None:
    if experiment.driver != "outside":
        return f"{experiment.id} is run by evalfleet, which stores each trace with its result."
    if experiment.status != "running" or experiment.archived:
        state = "archived" if experiment.archived else experiment.status
        return f"{experiment.id} is {state}, and can no longer change."
    return None
