"""Comparing two experiments: the verdict, and the cases behind it."""

from sqlalchemy import Connection

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.errors import InputError
from evalfleet_core.gates import thresholds
from evalfleet_core.gates.verdict import Judgement
from evalfleet_core.model.comparison import GatedComparison, Side
from evalfleet_core.model.verdict import Verdict
from evalfleet_registry.refusals import Invalid, NotFound
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import differing
from evalfleet_registry.store.reports.findings import Findings, findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.verdicts import choosing, judging, noise
from evalfleet_registry.store.verdicts.judging import Terms

_CASES_LISTED = 100


def compare(
    database: Database, workspace_id: str, baseline: str, candidate: str, terms: Terms
) -> GatedComparison:
    """Compare under the given terms, whichever the candidate pinned."""
    check_max_errors(terms)
    sides, anchor = choosing.for_comparison(database, workspace_id, baseline, candidate)
    summary = sides.candidate.summary
    if summary and (unknown := thresholds.unknown_scores(terms.gates, summary["stats"])):
        raise Invalid(unknown[0])
    found = noise.marked(database, sides, findings(database, sides, anchor))
    with database.read() as conn:
        return describe(
            conn, sides, found, terms._replace(gates=terms.gates | {"anchor": anchor}), _CASES_LISTED
        )


def behind_verdict(database: Database, experiment: ExperimentRow) -> GatedComparison:
    """Return the comparison with the baseline that the experiment pinned, under its stored verdict."""
    experiment, terms = judging.settled(database, experiment), judging.pinned_terms(experiment)
    with database.read() as conn:
        if (baseline := judging.pinned_baseline(conn, experiment)) is None:
            if pinned := terms.gates.get("baseline"):
                raise NotFound(f"The baseline {pinned} has been deleted.", "baseline_deleted")
            raise NotFound(f"{experiment.id} has no baseline.")
    sides = Sides(baseline, experiment)
    found = noise.marked(database, sides, findings(database, sides, terms.gates.get("anchor", ())))
    with database.read() as conn:
        return describe(conn, sides, found, terms, _CASES_LISTED, stored=experiment.verdict)


def check_max_errors(terms: Terms) -> None:
    try:
        thresholds.allowed_errors("0" if terms.max_errors is None else terms.max_errors, total=0)
    except InputError as error:
        raise Invalid(str(error)) from None


def describe(
    conn: Connection,
    sides: Sides,
    found: Findings,
    terms: Terms,
    limit: int = 0,
    stored: Verdict | None = None,
) -> GatedComparison:
    """Build the comparison from the findings, listing `limit` cases of each kind."""
    verdict, step, drift = _unfinished(sides) or judging.judged(conn, sides, found, terms)
    verdict = stored or verdict
    unnamed = ["Some results have no case id, and were paired in the order of their upload."]
    groups = [group for side in found["errors"].values() for group in side["groups"]]
    differing.name_cases(conn, sides, [item for group in groups for item in group["examples"]])
    return {
        "verdict": verdict["result"],
        "scores": step,
        "drift": {"anchor": terms.gates["anchor"], "scores": drift} if drift else None,
        "reasons": verdict["reasons"],
        "failed": verdict["failed"],
        "warnings": verdict["warnings"] + (unnamed if found["unnamed"] else []),
        "baseline": _side(sides.baseline),
        "candidate": _side(sides.candidate),
        "tolerance": terms.gates.get("tolerance", 0),
        "per_case": terms.gates.get("per_case", False),
        "cases": differing.cases(conn, sides, found, limit, means=True),
        "slices": found["slices"],
        "errors": found["errors"],
        "differences": found["differences"],
        "gates": verdict["gates"],
    }


def _unfinished(sides: Sides) -> Judgement | None:
    reasons = [
        f"The {role}, {side.id}, {'failed' if side.status == 'failed' else 'is not finished'}."
        for role, side in sides._asdict().items()
        if side.status != "completed"
    ]
    verdict = Verdict(
        result="error", reasons=reasons, baseline=None, compared_cases=0, failed=[], warnings=[], gates=[]
    )
    return Judgement(verdict, {}, {}) if reasons else None


def _side(experiment: ExperimentRow) -> Side:
    summary = summary_of(experiments.view(experiment))
    cost_usd = thresholds.total_cost_usd(summary, with_reused=True)  # It compares agents, and not bills.
    return {
        "experiment_id": experiment.id,
        "name": experiment.title,
        "status": experiment.status,
        "trials": experiment.done,
        "errors": summary["errors"] if experiment.summary else None,
        "cost_usd": cost_usd,
        "cost_per_trial_usd": None if cost_usd is None or not experiment.done else cost_usd / experiment.done,
        "latency_p50_s": thresholds.latency_s(summary, "p50"),
        "latency_p90_s": thresholds.latency_s(summary, "p90"),
    }
