"""One case: across its trials, across the runs of its eval, and in two experiments side by side."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from evalfleet_core.analysis.scores import case_mean
from evalfleet_core.gates.differences import divergence
from evalfleet_core.model.comparison import CaseComparison, Means
from evalfleet_core.model.results import CaseName, Measurements, Result, Span
from evalfleet_core.traces.parallel import Trajectory, matched_order
from evalfleet_core.traces.pool import Pool
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store import schema
from evalfleet_registry.store.experiments import cases, listing, results
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.traces import rows as traces
from evalfleet_registry.store.traces.codec import StoredTrace

_MAX_PREVIEWED_BYTES = 500_000


class Trial(NamedTuple):
    """A finished trial. `number` is its place in the experiment, and `trial` its place in the case."""

    number: int
    trial: int
    measurements: Measurements


class CaseRun:
    """A case's finished trials in one experiment. `reference` is its id, or its alias in a dataset."""

    def __init__(self, conn: Connection, experiment: ExperimentRow, reference: str) -> None:
        self.experiment = experiment
        self.reference = reference
        self.case_id = cases.id_of(conn, experiment, reference)
        self.scores = experiment.scores
        c = schema.results.c
        query = select(c.number, c.trial, c.marks)
        rows = conn.execute(query.where(c.experiment_key == experiment.key, results.of_case(self.case_id)))
        self.trials = sorted((Trial(*row) for row in rows), key=lambda row: row.trial)

    def mean(self, name: str, trials: Sequence[Trial] | None = None) -> float | None:
        """Return the mean over all the case's trials, or over some. A score that the experiment lacks has none."""
        if name not in self.scores:
            return None
        measured = [row.measurements for row in (self.trials if trials is None else trials)]
        return case_mean(measured, name, self.scores[name].scale)[0]

    def find(self, trial: int | None) -> Trial:
        """Return that trial, or without `trial` the first that has a result."""
        for row in self.trials:
            if trial in (None, row.trial):
                return row
        which = "" if trial is None else f" for trial {trial}"
        yet = " yet" if self.experiment.status == "running" else ""
        raise NotFound(f"Case {self.reference!r} has no result{which} in {self.experiment.id}{yet}.")

    def result(self, conn: Connection, trial: Trial) -> Result:
        found, _ = results.page(conn, self.experiment.key, trial.number - 1, 1, failed=False, case_id=None)
        cases.add_aliases(conn, self.experiment, found)
        results.add_counted(found, self.scores)
        return found[0]


def earlier_runs(conn: Connection, experiment: ExperimentRow, case_id: str, limit: int) -> list[CaseRun]:
    """Return the case in the eval's last `limit` earlier runs, newest first, less those that lack it."""
    same_eval = listing.Filter(name=experiment.title)
    earlier = listing.cursor_page(conn, experiment.workspace_id, same_eval, experiment.key, limit)
    return [run for row in earlier if (run := CaseRun(conn, row, case_id)).trials]


def compare_case(
    conn: Connection, baseline: ExperimentRow, candidate: ExperimentRow, reference: str, trial: int | None
) -> CaseComparison:
    """Compare one case in two experiments.

    Without `trial`, the results are the two that are furthest apart in the score that worsened most, or else
    in the one that improved most. A side that has no such result is None.
    """
    before, after = CaseRun(conn, baseline, reference), CaseRun(conn, candidate, reference)
    old_result, new_result = (
        row and run.result(conn, row)
        for run, row in zip((before, after), furthest_apart(before, after, trial), strict=True)
    )
    if not (shown := new_result or old_result):
        which = "" if trial is None else f" for trial {trial}"
        raise NotFound(f"Case {reference!r} has no result{which} in either experiment.")
    named = CaseName(case_id=shown["case_id"])
    if "case_alias" in shown:
        named["case_alias"] = shown["case_alias"]
    scores = {
        name: Means(baseline=before.mean(name), candidate=after.mean(name))
        for name in {**before.scores, **after.scores}
    }
    parting = None
    if old_result and new_result:
        old_calls, new_calls = old_result.get("tool_calls", []), new_result.get("tool_calls", [])
        if (parting := divergence(old_calls, new_calls)) and parting["kind"] in ("tool", "arguments"):
            order = matched_order(
                Trajectory(old_calls, *trace_of(conn, baseline, old_result)),
                Trajectory(new_calls, *trace_of(conn, candidate, new_result)),
            )
            parting = divergence(old_calls, [new_calls[index] for index in order])
    return {**named, "scores": scores, "baseline": old_result, "candidate": new_result, "divergence": parting}


def furthest_apart(before: CaseRun, after: CaseRun, trial: int | None) -> tuple[Trial | None, Trial | None]:
    """Return a trial of each side: that of this number, or else the two that `compare_case` describes."""
    specs = {**before.scores, **after.scores}
    changes = sorted(
        (specs[name].scale.sign * (new - old) / specs[name].scale.unit, name)
        for name in specs
        if (old := before.mean(name)) is not None and (new := after.mean(name)) is not None and old != new
    )
    change, name = (changes[0] if changes[0][0] < 0 else changes[-1]) if changes else (0, "")
    return _extreme(before, trial, name, best=change < 0), _extreme(after, trial, name, best=change > 0)


def most_unlike(run: CaseRun, other: CaseRun, chosen: Trial) -> Trial | None:
    """Return the run's trial that ended least like a trial of `other`, which may be the same run."""

    def distance(row: Trial) -> tuple[float, bool]:
        apart = float(row.measurements["outcome"] != chosen.measurements["outcome"])
        for name, spec in run.scores.items():
            own, theirs = run.mean(name, [row]), other.mean(name, [chosen])
            apart += 0 if own is None or theirs is None else abs(own - theirs) / spec.scale.unit
        return apart, row.trial == chosen.trial

    is_own = run.experiment.key == other.experiment.key
    rows = [row for row in run.trials if not (is_own and row.number == chosen.number)]
    return max(rows, key=distance, default=None)


def trace_of(conn: Connection, experiment: ExperimentRow, result: Result) -> tuple[list[Span], Pool]:
    """Return a trial's pooled spans in the order of their start, and their pool."""
    trace = StoredTrace.empty()
    if (trace_id := result["trace_id"]) is not None:
        trace = traces.read(conn, experiment.key, [trace_id]).get(trace_id, trace)
    return sorted(trace.pooled_spans(), key=lambda span: span["start_ns"]), trace.pool


def inputs(conn: Connection, experiment: ExperimentRow, case_ids: Sequence[str]) -> dict[str, Any]:
    """Return the inputs of listed cases by id, less those that are too large to read for a list."""
    c = cases.resolved.c
    wanted = c.experiment_key == experiment.key, c.case_id.in_(case_ids)
    query = select(c.case_id, c.body).where(*wanted, func.length(c.body) <= _MAX_PREVIEWED_BYTES)
    return {case_id: json.loads(body)["input"] for case_id, body in conn.execute(query)}


def _extreme(run: CaseRun, trial: int | None, name: str, *, best: bool) -> Trial | None:
    def rank(row: Trial) -> tuple[bool, float]:
        if (value := run.mean(name, [row])) is None:
            return True, 0
        return False, value * run.scores[name].scale.sign * (-1 if best else 1)

    rows = [row for row in run.trials if trial in (None, row.trial)]
    return min(rows, key=rank, default=None)
