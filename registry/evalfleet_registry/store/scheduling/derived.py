"""An experiment that `retry` or `rescore` made, as dispatch and claims see it. Its source is only read."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, Row, delete, select

from evalfleet_core.model.experiments import Source
from evalfleet_core.model.working import Earlier
from evalfleet_core.traces import attributes as attrs
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import results
from evalfleet_registry.store.schema.fleet import backlog
from evalfleet_registry.store.traces import rows as traces


def take_backlog(conn: Connection, experiment: ExperimentRow, count: int) -> dict[int, str]:
    """The case ids of the next trials to run, by trial number."""
    own = backlog.c.experiment_key == experiment.key
    # Starting from `next_number` spares PostgreSQL the index entries of rows that are deleted.
    waiting = (own, backlog.c.number >= experiment.next_number)
    query = select(backlog.c.number, backlog.c.case_id).where(*waiting).order_by(backlog.c.number)
    taken: dict[int, str] = dict(conn.execute(query.limit(max(count, 0))).all())
    if taken:
        conn.execute(delete(backlog).where(*waiting, backlog.c.number <= max(taken)))
    return taken


def earlier(conn: Connection, experiment: ExperimentRow, numbers: Collection[int]) -> "dict[int, Earlier]":
    """By trial number, the source's result for each of these trials that needs no agent."""
    how: Source = experiment.plan["source"]
    source = experiments.get(conn, how["experiment_id"])
    query = select(results).where(results.c.experiment_key == source.key, results.c.number.in_(numbers))
    if how["calls_agent"]:
        query = query.where(results.c.outcome == "ok", results.c.failed)
    rows = conn.execute(query).all()
    spans = traces.read(conn, source.key, [row.trace_id for row in rows])
    return {
        row.number: {
            "marks": row.marks,
            "evidence": row.evidence,
            "spans": restamped(spans[row.trace_id], source, experiment) if row.trace_id in spans else None,
            "settled": _settled(row, source) if how["command"] == "retry" else [],
            "as_stored": how["as_stored"],
        }
        for row in rows
    }


def restamped(spans: str, source: ExperimentRow, experiment: ExperimentRow) -> str:
    """Quotes within a JSON string are escaped, so no text of a user's can pass for the stamp."""
    stamp = f'"{attrs.EXPERIMENT_ID}":"{{}}"'
    return spans.replace(stamp.format(source.id), stamp.format(experiment.id))


def _settled(result: Row[Any], source: ExperimentRow) -> list[str]:
    failed = {source.tally["owners"].get(name, name) for name in result.marks["scorer_errors"]}
    return [scorer["name"] for scorer in source.scorers if scorer["name"] not in failed]
