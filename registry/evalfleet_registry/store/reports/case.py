"""One case in two experiments."""

import json
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, func, select

from evalfleet_core.gates.divergence import divergence
from evalfleet_core.gates.findings import case_mean
from evalfleet_core.model.results import Result
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports.case_history import CaseRun, Trial

_MAX_PREVIEWED_BYTES = 500_000


def compare_case(
    conn: Connection, baseline: ExperimentRow, candidate: ExperimentRow, reference: str, trial: int | None
) -> dict[str, Any]:
    """The case's means, a result from each side, and where their tool calls part.

    Without `trial`, the results are the two that are furthest apart in the score that fell most, or else in
    the one that rose most. A side that has no such result is None.
    """
    before, after = CaseRun(conn, baseline, reference), CaseRun(conn, candidate, reference)
    scores = {
        name: {"baseline": before.mean(name), "candidate": after.mean(name)}
        for name in before.owners | after.owners
    }
    changes = sorted(
        (new - old, name)
        for name in scores
        if (old := before.mean(name)) is not None and (new := after.mean(name)) is not None and old != new
    )
    change, name = (changes[0] if changes[0][0] < 0 else changes[-1]) if changes else (0, "")
    old_result = _result(conn, before, trial, name, best=change < 0)
    new_result = _result(conn, after, trial, name, best=change > 0)
    if not (shown := new_result or old_result):
        which = "" if trial is None else f" for trial {trial}"
        raise NotFound(f"Case {reference!r} has no result{which} in either experiment.")
    return {
        **{key: value for key, value in shown.items() if key in ("case_id", "case_alias")},
        "scores": scores,
        "baseline": old_result,
        "candidate": new_result,
        "divergence": divergence(old_result.get("tool_calls", []), new_result.get("tool_calls", []))
        if old_result and new_result
        else None,
    }


def inputs(conn: Connection, experiment: ExperimentRow, case_ids: Sequence[str]) -> dict[str, Any]:
    """By case id, for a list of cases. A case that is too large to read for that is left out."""
    c = cases.resolved.c
    wanted = c.experiment_key == experiment.key, c.case_id.in_(case_ids)
    query = select(c.case_id, c.body).where(*wanted, func.length(c.body) <= _MAX_PREVIEWED_BYTES)
    return {case_id: json.loads(body)["input"] for case_id, body in conn.execute(query)}


def _result(conn: Connection, run: CaseRun, trial: int | None, name: str, *, best: bool) -> Result | None:
    def rank(row: Trial) -> tuple[bool, float]:
        value = case_mean([row.marks], name, run.owners)[0]
        return value is None, (value or 0) * (-1 if best else 1)

    rows = [row for row in run.trials if trial in (None, row.trial)]
    return run.result(conn, min(rows, key=rank)) if rows else None
