"""Filling a retry or a rescore from its source, a batch in each transaction.

Each trial is either carried over, with its result and its trace, or put in the backlog. Until the experiment is
sealed, its `next_number` says how far the copy has got.
"""

import json
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, func, insert, literal, select

from evalfleet_core.base.ids import new_span_id
from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import Source
from evalfleet_core.model.working import Commit, Receipt
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.verify import find_fault, score_spans
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import upsert
from evalfleet_registry.store.experiments import cases, tally
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import derived, lifecycle
from evalfleet_registry.store.schema import results
from evalfleet_registry.store.schema.fleet import backlog
from evalfleet_registry.store.traces import rows as traces

_BATCH_TRIALS = 1000
_BATCH_BYTES = 8_000_000


def copy_batch(conn: Connection, experiment: ExperimentRow) -> None:
    """The last batch seals the experiment, which is locked."""
    experiments.require_running(experiment)
    source = _source(conn, experiment)
    per_case = source.plan["trials"]
    numbers = _next_batch(conn, source, experiment.next_number)
    positions = numbers[0] // per_case, numbers[-1] // per_case
    _copy_cases(conn, source, experiment, *positions)
    carried = _carry(conn, source, experiment, numbers)
    ids = cases.ids(conn, source.key, *positions)
    if to_run := [number for number in numbers if number not in carried]:
        rows = [
            {"experiment_key": experiment.key, "number": n, "case_id": ids[n // per_case]} for n in to_run
        ]
        conn.execute(insert(backlog), rows)
    experiments.change(
        conn,
        experiment,
        next_number=numbers.stop % source.total,
        done=experiment.done + len(carried),
        total=source.total,
        tally=experiment.tally,
        dataset_id=source.dataset_id,
        dataset_revision=source.dataset_revision,
    )
    if numbers.stop == source.total:
        lifecycle.seal(conn, experiment, source.total // per_case)


def _source(conn: Connection, experiment: ExperimentRow) -> ExperimentRow:
    if "source" not in (experiment.plan or {}):
        raise Conflict(f"{experiment.id} has no source to copy.")
    source = experiments.get(conn, experiment.plan["source"]["experiment_id"], experiment.workspace_id)
    if source.status == "running" or source.plan is None or not source.sealed:
        raise Conflict(f"{source.id} cannot be a source: it must have pinned its cases, and have ended.")
    if source.plan["trials"] != experiment.plan["trials"]:
        raise Conflict(f"{experiment.id} must have as many trials of each case as {source.id} has.")
    if source.done < source.total and not experiment.plan["source"]["calls_agent"]:
        raise Conflict(f"{source.id} has trials without a result, which cannot be scored.")
    return source


def _of(source: ExperimentRow, numbers: range) -> tuple[Any, ...]:
    return results.c.experiment_key == source.key, results.c.number.between(numbers[0], numbers[-1])


def _next_batch(conn: Connection, source: ExperimentRow, start: int) -> range:
    numbers = range(start, min(start + _BATCH_TRIALS, source.total))
    sizes = select(results.c.number, results.c.trace_bytes + func.length(results.c.evidence))
    room = _BATCH_BYTES
    for number, size in conn.execute(sizes.where(*_of(source, numbers)).order_by(results.c.number)).all():
        if (room := room - size) <= 0:
            return range(start, number + 1)
    return numbers


def _copy_cases(
    conn: Connection, source: ExperimentRow, experiment: ExperimentRow, first: int, last: int
) -> None:
    c = schema.cases.c
    columns = [column for column in c if column is not c.experiment_key]
    rows = select(literal(experiment.key), *columns)
    rows = rows.where(c.experiment_key == source.key, c.position.between(first, last))
    copy = upsert(conn, schema.cases).from_select([c.experiment_key, *columns], rows)
    conn.execute(copy.on_conflict_do_nothing())


def _carry(conn: Connection, source: ExperimentRow, experiment: ExperimentRow, numbers: range) -> set[int]:
    """Copy the results that stand as they are, and give their numbers."""
    how: Source = experiment.plan["source"]
    query = select(results).where(*_of(source, numbers))
    if how["command"] == "rescore":
        query = query.where(results.c.outcome == "lost")
    elif how["calls_agent"]:
        query = query.where(~results.c.failed)
    rows = [row for row in conn.execute(query) if not row.marks["scorer_errors"]]
    own = (
        schema.traces.c.experiment_key == source.key,
        schema.traces.c.trace_id.in_([r.trace_id for r in rows]),
    )
    found = {trace.trace_id: trace for trace in conn.execute(select(schema.traces).where(*own))}
    # Read after the traces, since pruning marks an experiment before it drops any.
    pruned = experiments.get(conn, source.id).pruned_at is not None
    result_rows, trace_rows, wanting = [], [], []
    for row in rows:
        trace = found.get(row.trace_id)
        if trace is not None and _is_sound(row, trace.spans, source):
            spans = derived.restamped(trace.spans, source, experiment)
            trace_rows.append(trace._asdict() | {"experiment_key": experiment.key, "spans": spans})
            result_rows.append(row._asdict() | {"experiment_key": experiment.key})
        elif pruned or row.outcome == "lost":
            wanting.append(row)
    for row, commit in zip(wanting, _outlines(conn, experiment, wanting), strict=True):
        trace_rows.append(traces.row_of(experiment.key, commit))
        sizes = {"span_count": len(commit["spans"]), "trace_bytes": len(trace_rows[-1]["spans"])}
        result_rows.append(row._asdict() | sizes | {"experiment_key": experiment.key})
    owners = source.tally["owners"]
    for result in result_rows:
        tally.add(
            experiment.tally, result["marks"], {name: owners[name] for name in result["marks"]["scores"]}
        )
    if result_rows:
        conn.execute(insert(results), result_rows)
        conn.execute(insert(schema.traces), trace_rows)
    return {result["number"] for result in result_rows}


def _is_sound(result: Row[Any], spans: str, source: ExperimentRow) -> bool:
    """A completed source's traces were read back by its finalizer, so they are not decoded again."""
    if len(spans) != result.trace_bytes:
        return False
    if source.status == "completed":
        return True
    receipt: Receipt = {
        "number": result.number,
        "case_id": result.case_id,
        "trace_id": result.trace_id,
        "span_count": result.span_count,
        "trace_bytes": result.trace_bytes,
        "scores": [name for name, value in result.marks["scores"].items() if value is not None],
    }
    versions = {scorer["scorer_id"]: scorer["version"] for scorer in source.scorers}
    try:
        return find_fault(receipt, json.loads(spans), versions) is None
    except ValueError:
        return False


def _outlines(conn: Connection, experiment: ExperimentRow, rows: Sequence[Row[Any]]) -> list[Commit]:
    """For results whose traces are gone, what the result itself can give: a root, marked incomplete, and scores."""
    bodies = cases.bodies(conn, experiment.key, {row.case_id for row in rows})
    pinned = {scorer["name"]: scorer for scorer in experiment.scorers}
    commits: list[Commit] = []
    for row in rows:
        measurements, evidence, end_ns = row.marks, json.loads(row.evidence), int(row.created_at * 1e9)
        start_ns, case_input = (
            end_ns - int(measurements["duration_s"] * 1e9),
            json.loads(bodies[row.case_id])["input"],
        )
        root = attrs.root(new_span_id(), start_ns, end_ns, row.trial, row.attempts, case_input, measurements)
        root["attributes"] |= {attrs.COMPLETE: False, attrs.OUTPUT: attrs.payload(evidence["output"])}
        spans = [
            *score_spans(measurements["scores"], evidence["score_details"], pinned, root["span_id"], end_ns),
            root,
        ]
        for span in spans:
            span["attributes"] |= attrs.stamps(experiment.id, row.case_id, experiment.config, experiment.plan)
        commits.append(
            {
                "experiment_id": experiment.id,
                "case_id": row.case_id,
                "trial": row.trial,
                "trace_id": row.trace_id,
                "marks": measurements,
                "score_owners": {},
                "evidence": row.evidence,
                "spans": [(span["span_id"], to_json(span)) for span in spans],
            }
        )
    return commits
