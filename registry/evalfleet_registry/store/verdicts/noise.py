"""Marking a comparison's regressed cases as newly broken or flaky, from the eval's earlier passing runs."""

from collections.abc import Sequence
from typing import cast

from sqlalchemy import Connection

from evalfleet_core.base.batches import batched
from evalfleet_core.gates import noise
from evalfleet_core.gates.baselines import Setting
from evalfleet_core.gates.findings import compared_scales, moved_scores
from evalfleet_core.gates.regression import Pairs
from evalfleet_core.model.comparison import CaseHistory
from evalfleet_registry.store import artifacts, schema
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import findings, pairing
from evalfleet_registry.store.reports.findings import Findings
from evalfleet_registry.store.reports.pairing import Sides

_CASES_PER_QUERY = 200
_RUNS_SEARCHED = 500
_KEPT_AS = "history"
_LISTED_FIRST = "newly_broken", None, "flaky"


def marked(database: Database, sides: Sides, found: Findings) -> Findings:
    """Return the findings with the regressed cases' `history`, and the newly broken first."""
    if not (regressed := found["ranked"]["regressed"]):
        return found
    history = findings.kept(database, sides, _KEPT_AS, lambda conn: _history(conn, sides, regressed))
    ranked = sorted(regressed, key=lambda case_id: _LISTED_FIRST.index(history.get(case_id)))
    return cast(Findings, {**found, "ranked": {**found["ranked"], "regressed": ranked}, "history": history})


def is_quick(database: Database, sides: Sides, found: Findings) -> bool:
    """Say whether marking would read few results, or none."""
    return len(found["ranked"]["regressed"]) <= _CASES_PER_QUERY or findings.is_quick(
        database, sides, _KEPT_AS
    )


def _history(conn: Connection, sides: Sides, regressed: Sequence[str]) -> dict[str, CaseHistory]:
    baseline, candidate = sides
    runs, specs = _earlier(conn, sides), candidate.scores
    scales = {name: scale for name, scale in compared_scales(baseline.scores, specs).items() if name in specs}
    alike = {
        name: [run.id for run in runs if name in (own := run.scores) and specs[name].is_like(own[name])]
        for name in scales
    }
    history = {}
    for case_ids in batched(regressed, lambda _: 1, _CASES_PER_QUERY):
        tonight = pairing.measurements_of(conn, candidate, case_ids)
        before = {run.id: pairing.measurements_of_same(conn, run, candidate, case_ids) for run in runs}
        for index, case_id in enumerate(case_ids):
            fallen = {
                name: (scales[name], [before[run_id][index] for run_id in alike[name]])
                for name, means in moved_scores(before[baseline.id][index], tonight[index], scales).items()
                if (Pairs(scales[name]).add(means["baseline"], means["candidate"]) or 0) < 0
            }
            if mark := noise.history(tonight[index], fallen):
                history[case_id] = mark
    return history


def _earlier(conn: Connection, sides: Sides) -> list[ExperimentRow]:
    """Return, oldest first, the baseline and the latest fresh runs that passed and are as like the candidate."""
    baseline, candidate = sides
    c, wanted = schema.experiments.c, _setting(candidate)
    query = artifacts.visible(schema.experiments, candidate.workspace_id).where(
        c.title == candidate.title, c.status == "completed", c.key < candidate.key, c.key != baseline.key
    )
    furthest = wanted.distance(_setting(baseline))
    # The baseline has its source's trials, which must not count twice.
    source = baseline.plan.get("source") if baseline.plan else None
    runs = [
        run
        for run in map(ExperimentRow.of, conn.execute(query.order_by(c.key.desc()).limit(_RUNS_SEARCHED)))
        if run.verdict
        and run.verdict["result"] == "pass"
        and not (run.plan and run.plan.keys() & {"source", "reuse"})
        and not (source and source["experiment_id"] == run.id)
        and (run.is_sample or not run.standing or run.standing["eligible"])
        and wanted.is_same_arm(own := _setting(run))
        and wanted.distance(own) <= furthest
    ]
    return sorted([baseline, *runs[: noise.EARLIER_RUNS - 1]], key=lambda run: run.key)


def _setting(run: ExperimentRow) -> Setting:
    return Setting.of(run.config, run.plan, run.scorers)
