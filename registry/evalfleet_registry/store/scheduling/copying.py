"""What a retry, a rescore or a continuation takes from its source, whose results are only read.

It is filled a batch in each transaction. Each trial is either carried over, with its result and its trace, or put in
the backlog. Until the experiment is sealed, its `next_number` says how far the copy has got.
"""

import json
from collections.abc import Collection, Sequence

from sqlalchemy import ColumnElement, Connection, insert, literal, select

from evalfleet_core.analysis.usage import usages_in
from evalfleet_core.base.batches import batched
from evalfleet_core.base.ids import new_span_id
from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import Source
from evalfleet_core.model.results import Evidence, Span, Usage
from evalfleet_core.model.working import Earlier
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.verify import find_fault, score_spans
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import upsert
from evalfleet_registry.store.experiments import cases, packages, results, tally
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.results import NewResult, ResultRow
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import lifecycle
from evalfleet_registry.store.traces import codec
from evalfleet_registry.store.traces import rows as traces

_BATCH_TRIALS = 1000
_BATCH_BYTES = 8_000_000
_RESULT = schema.results.c


def copy_batch(conn: Connection, experiment: ExperimentRow) -> None:
    """Copy the next trials. The last batch seals the experiment, which is locked."""
    experiments.require_running(experiment)
    source = _source(conn, experiment)
    per_case = source.required_plan["trials"]
    numbers = _next_batch(conn, source, experiment.next_number)
    positions = numbers[0] // per_case, numbers[-1] // per_case
    _copy_cases(conn, source.key, experiment, *positions)
    carried = _carry(conn, source, experiment, numbers)
    ids = cases.ids(conn, source.key, *positions)
    if to_run := [{"number": n, "case_id": ids[n // per_case]} for n in numbers if n not in carried]:
        conn.execute(insert(schema.backlog).values(experiment_key=experiment.key), to_run)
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
        packages.copy(conn, source.key, experiment.key)
        lifecycle.seal(conn, experiment, source.total // per_case)


def earlier(
    conn: Connection,
    experiment: ExperimentRow,
    numbers: Collection[int],
    stamp: str | None = None,
    *,
    with_spans: bool = True,
) -> dict[int, Earlier]:
    """Return, by trial number, the source's result for each of these trials that needs no agent.

    The spans name the experiment `stamp`, or else this one.
    """
    if not numbers or (how := experiment.required_plan.get("source")) is None:
        return {}
    source = experiments.get(conn, how["experiment_id"])
    stale = _stale(experiment, source)
    conditions: list[ColumnElement[bool]] = [_RESULT.number.in_(numbers)]
    if how["command"] == "retry" and how["calls_agent"]:
        conditions += [_RESULT.outcome == "ok", *([] if stale else [_RESULT.failed])]
    rows = results.read(conn, source.key, *conditions)
    found = traces.read(conn, source.key, [row.trace_id for row in rows]) if with_spans else {}
    stamp = stamp or experiment.id
    own: dict[int, Earlier] = {
        row.number: {
            "marks": row.marks,
            "evidence": row.evidence,
            "spans": to_json(spans) if (spans := _spans(found, row, stamp)) else None,
            "pool": dict(found[row.trace_id].pool.entries) if spans else {},
            "settled": _settled(row, source),
            "as_stored": how["as_stored"],
        }
        for row in rows
    }
    if how["command"] == "resume":  # Its source may have had a source too, and not got to all of that.
        own |= earlier(conn, source, set(numbers) - own.keys(), stamp, with_spans=with_spans)
    return {
        number: {**one, "settled": [name for name in one["settled"] if name not in stale]}
        for number, one in own.items()
        if not _runs_again(one, how)
    }


def count_carried(conn: Connection, experiment: ExperimentRow, finished: Sequence[NewResult]) -> None:
    """Note in the tally what the source paid of these results, where they were only scored."""
    if "carried_usd" not in experiment.tally:
        return
    # A lost trial's result has taken nothing from the source's.
    numbers = [new.row.number for new in finished if new.row.marks["outcome"] != "lost"]
    for one in earlier(conn, experiment, numbers, with_spans=False).values():
        tally.add_carried(experiment.tally, _kept_usages(one))


def _kept_usages(result: Earlier) -> list[Usage]:
    """Return what a result that is scored again keeps: the scorers' usage too, if any of their scores stands."""
    measurements = result["marks"]
    if result["settled"]:
        return usages_in(measurements)
    evidence: Evidence = json.loads(result["evidence"])
    roles = evidence.get("role_usage_parts", [measurements.get("role_usage", {})])[0]
    return [measurements["usage"], *roles.values()]


def _stale(experiment: ExperimentRow, source: ExperimentRow) -> set[str]:
    """Name the source's scorers whose scores do not stand in the new experiment."""
    how = experiment.required_plan["source"]
    kept = () if how["command"] == "rescore" or how.get("changed_expected") else experiment.scorers
    versions = {scorer["name"]: scorer["version"] for scorer in kept}
    return {scorer["name"] for scorer in source.scorers if versions.get(scorer["name"]) != scorer["version"]}


def _runs_again(result: Earlier, how: Source) -> bool:
    """Tell whether the agent must give again what the scorers read, since storing changed it or it is gone."""
    if how["calls_agent"] and result["marks"].get("needs_world"):
        return True
    if not (how["calls_agent"] and how.get("reads") and result["marks"]["outcome"] == "ok"):
        return False
    evidence: Evidence = json.loads(result["evidence"])
    converted = () if how["as_stored"] else evidence.get("converted", ())
    damaged = {
        *evidence["truncated"],
        *(name for name in converted if not evidence.get("types", {}).get(name)),
    }
    return not damaged.isdisjoint(how["reads"])


def _source(conn: Connection, experiment: ExperimentRow) -> ExperimentRow:
    if (plan := experiment.plan) is None or "source" not in plan:
        raise Conflict(f"{experiment.id} has no source to copy.")
    how = plan["source"]
    continues = how["command"] == "resume"
    source = experiments.get(conn, how["experiment_id"], experiment.workspace_id, lock=continues)
    if (source.status == "running" and not continues) or source.plan is None or not source.sealed:
        raise Conflict(f"{source.id} cannot be a source: it must have pinned its cases, and have ended.")
    if source.plan["trials"] != plan["trials"]:
        raise Conflict(f"{experiment.id} must have as many trials of each case as {source.id} has.")
    if continues:
        _end_in_favour_of(conn, source, experiment)
    elif source.done < source.total and not how["calls_agent"]:
        raise Conflict(f"{source.id} has trials without a result, which cannot be scored.")
    return source


def _end_in_favour_of(conn: Connection, source: ExperimentRow, continuation: ExperimentRow) -> None:
    """End a continuation's source, so that each of its trials has one place in which to run."""
    if source.status == "running":
        reason = f"An upgrade replaced scorers that it pinned, so it went on as {continuation.id}."
        lifecycle.fail(conn, source, {"reason": reason, "case_ids": [], "continued_as": continuation.id})
    elif not source.failure or source.failure.get("continued_as") != continuation.id:
        raise Conflict(f"{source.id} has ended meanwhile, so {continuation.id} cannot go on with it.")


def _next_batch(conn: Connection, source: ExperimentRow, start: int) -> range:
    numbers = range(start, min(start + _BATCH_TRIALS, source.total))
    query = select(_RESULT.number, _RESULT.trace_bytes + codec.EVIDENCE_BYTES)
    query = query.where(_RESULT.experiment_key == source.key, _RESULT.number.between(start, numbers[-1]))
    sizes: dict[int, int] = dict(conn.execute(query).all())
    return numbers[: len(next(batched(numbers, lambda number: sizes.get(number, 0), _BATCH_BYTES)))]


def _copy_cases(conn: Connection, source_key: int, experiment: ExperimentRow, first: int, last: int) -> None:
    """Copy the cases. Those that were sent keep their bodies, and take only their place in a dataset."""
    c, sent = schema.cases.c, experiment.required_plan["source"].get("own_cases")
    if sent and len(cases.ids(conn, experiment.key, first, last)) <= last - first:
        raise Conflict(f"{experiment.id} was interrupted before its cases were stored. Start it again.")
    columns = [column for column in c if column is not c.experiment_key]
    rows = select(literal(experiment.key), *columns)
    rows = rows.where(c.experiment_key == source_key, c.position.between(first, last))
    copy = upsert(conn, schema.cases).from_select([c.experiment_key, *columns], rows)
    record = {"record_version_key": copy.excluded.record_version_key}
    conn.execute(copy.on_conflict_do_update(index_elements=[c.experiment_key, c.position], set_=record))


def _carry(conn: Connection, source: ExperimentRow, experiment: ExperimentRow, numbers: range) -> set[int]:
    """Copy the results that stand as they are, and return their numbers."""
    how, standing = experiment.required_plan["source"], [_RESULT.number.between(numbers[0], numbers[-1])]
    if how["command"] != "retry" or _stale(experiment, source):
        standing.append(_RESULT.outcome.in_(["lost"]))
    if how["command"] == "retry" and how["calls_agent"]:
        standing.append(_RESULT.failed.is_(False))
    rows = [row for row in results.read(conn, source.key, *standing) if not row.marks["scorer_errors"]]
    found = traces.read(conn, source.key, [row.trace_id for row in rows])
    # Read after the traces, since pruning marks an experiment before it drops any.
    pruned = experiments.get(conn, source.id).pruned_at is not None
    outlined = {row.number: row.case_id for row in rows if pruned or row.marks["outcome"] == "lost"}
    bodies = cases.bodies(conn, source.key, set(outlined.values()))
    versions = {scorer["scorer_id"]: scorer["version"] for scorer in source.scorers}
    carried = []
    for row in rows:
        trace = found.get(row.trace_id) or codec.StoredTrace.empty()
        spans = _spans(found, row, experiment.id) if trace.text_bytes == row.trace_bytes else []
        if find_fault(results.receipt(row), spans, versions):
            if row.number not in outlined:
                continue
            spans = _outline(experiment, row, bodies[row.case_id])
        owners = {name: source.tally["owners"][name] for name in row.marks["scores"]}
        carried.append(NewResult(row, codec.encode(spans, trace.pool.needed_by(spans), row.evidence), owners))
    if carried:
        results.add(conn, experiment.key, experiment.tally, carried)
    tally.add_carried(experiment.tally, (usage for new in carried for usage in usages_in(new.row.marks)))
    return {new.row.number for new in carried}


def _spans(found: dict[str, codec.StoredTrace], result: ResultRow, experiment_id: str) -> list[Span]:
    """Return a result's pooled spans, stamped as the new experiment's, or none if its trace is missing or garbled."""
    try:
        spans = found[result.trace_id].pooled_spans()
    except (KeyError, ValueError):
        return []
    for span in spans:
        if attrs.EXPERIMENT_ID in span["attributes"]:
            span["attributes"][attrs.EXPERIMENT_ID] = experiment_id
    return spans


def _outline(experiment: ExperimentRow, row: ResultRow, case: str) -> list[Span]:
    """Make what a result itself can give of a trace that is gone: its scores, and a root marked incomplete."""
    measured, evidence, end_ns = row.marks, json.loads(row.evidence), int(row.created_at * 1e9)
    times_ns = end_ns - int(measured["duration_s"] * 1e9), end_ns
    root = attrs.root(new_span_id(), *times_ns, row.trial, row.attempts, json.loads(case)["input"], measured)
    root["attributes"] |= {attrs.COMPLETE: False, attrs.OUTPUT: attrs.payload(evidence["output"])}
    pinned = {scorer["name"]: scorer for scorer in experiment.scorers}
    scores = score_spans(measured["scores"], evidence["score_details"], pinned, root["span_id"], end_ns)
    stamps = attrs.stamps(experiment.id, row.case_id, experiment.config, experiment.required_plan)
    return [{**span, "attributes": span["attributes"] | stamps} for span in (*scores, root)]


def _settled(result: ResultRow, source: ExperimentRow) -> list[str]:
    failed = {source.tally["owners"].get(name, name) for name in result.marks["scorer_errors"]}
    return [scorer["name"] for scorer in source.scorers if scorer["name"] not in failed]
