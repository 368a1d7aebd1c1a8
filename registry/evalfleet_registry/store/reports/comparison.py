"""Comparing two experiments: the verdict, and the cases behind it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import cast

from sqlalchemy import Connection

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.errors import InputError
from evalfleet_core.client.comparisons import PREVIOUS
from evalfleet_core.gates import thresholds
from evalfleet_core.gates.findings import moved_scores
from evalfleet_core.gates.regression import Pairs, decide
from evalfleet_core.model.comparison import CaseKind, ComparedCases, Comparison, Decision, ListedCase, Side
from evalfleet_core.model.experiments import Gates
from evalfleet_core.model.results import CaseName
from evalfleet_registry.refusals import Invalid, NotFound
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import cases, listing, tally
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import pairing
from evalfleet_registry.store.reports.findings import Findings, findings
from evalfleet_registry.store.reports.pairing import Sides

_CASES_LISTED = 100


def resolve(conn: Connection, workspace_id: str, baseline: str, candidate: str) -> Sides:
    """Find both experiments. The baseline may be `previous`: the eval's last completed run before the candidate."""
    after = find(conn, workspace_id, candidate)
    if baseline != PREVIOUS:
        return Sides(find(conn, workspace_id, baseline), after)
    wanted = listing.Filter(name=after.title, status="completed")
    if not (earlier := listing.cursor_page(conn, workspace_id, wanted, after.key, 1)):
        raise NotFound(f"{after.title!r} has no completed run before {after.id}.")
    return Sides(earlier[0], after)


def compare(
    database: Database, workspace_id: str, baseline: str, candidate: str, gates: Gates, max_errors: str
) -> Comparison:
    with database.read() as conn:
        sides = resolve(conn, workspace_id, baseline, candidate)
    allowed = allowed_errors(max_errors, sides.candidate)
    found = findings(database, sides)
    with database.read() as conn:
        return judge(conn, sides, found, gates, allowed, _CASES_LISTED)


def allowed_errors(max_errors: str, candidate: ExperimentRow) -> int:
    try:
        return thresholds.allowed_errors(max_errors, candidate.total)
    except InputError as error:
        raise Invalid(str(error)) from None


def judge(
    conn: Connection, sides: Sides, found: Findings, gates: Gates, allowed: int, limit: int = 0
) -> Comparison:
    """Build the comparison from the findings, with `allowed` errors, listing `limit` cases of each kind."""
    tolerance, per_case = gates.get("tolerance", 0), gates.get("per_case", False)
    unfinished = [
        f"The {role}, {side.id}, {'failed' if side.status == 'failed' else 'is not finished'}."
        for role, side in sides._asdict().items()
        if side.status != "completed"
    ]
    decision: Decision = {"verdict": "error", "scores": {}, "reasons": unfinished, "warnings": []}
    if not unfinished:
        decision = decide(
            {name: Pairs.restored(state) for name, state in found["pairs"].items()},
            tolerance=tolerance,
            per_case=per_case,
            missing_cases=len(found["ranked"]["missing"]),
            errors=summary_of(experiments.view(sides.candidate))["errors"],
            allowed_errors=allowed,
        )
        decision["warnings"] += _warnings(sides, found)
    differing = {
        kind: {"count": len(ids), "items": listed(conn, sides, kind, ids[:limit])}
        for kind, ids in found["ranked"].items()
    }
    groups = [group for side in found["errors"].values() for group in side["groups"]]
    _add_aliases(conn, sides, [item for group in groups for item in group["examples"]])
    return {
        **decision,
        "baseline": _side(sides.baseline),
        "candidate": _side(sides.candidate),
        "tolerance": tolerance,
        "per_case": per_case,
        "cases": cast(ComparedCases, {"paired": found["paired"], **differing}),
        "slices": found["slices"],
        "errors": found["errors"],
        "differences": found["differences"],
    }


def listed(conn: Connection, sides: Sides, kind: CaseKind, case_ids: Sequence[str]) -> list[ListedCase]:
    """Describe some of the findings' `ranked` cases of one kind."""
    items: list[ListedCase] = [{"case_id": case_id} for case_id in case_ids]
    if kind in ("regressed", "improved"):
        old_owners, new_owners = (tally.owners(side.tally, side.scorers) for side in sides)
        olds, news = (pairing.measurements_of(conn, side, case_ids) for side in sides)
        for item, old, new in zip(items, olds, news, strict=True):
            item["scores"] = moved_scores(old, old_owners, new, new_owners)
    _add_aliases(conn, sides, items)
    return items


def find(conn: Connection, workspace_id: str, reference: str) -> ExperimentRow:
    with suppress(NotFound):  # A pinned baseline still serves after it is archived.
        return experiments.get(conn, reference, workspace_id)
    return experiments.find(conn, workspace_id, reference)


def _warnings(sides: Sides, found: Findings) -> Iterator[str]:
    if sides.baseline.id == sides.candidate.id:
        yield "The baseline and the candidate are the same experiment."
    if changed := len(found["ranked"]["changed"]):
        which = "1 case has" if changed == 1 else f"{changed:,} cases have"
        yield f"{which} the same id but other content, so a change may not be the agent's."
    for difference in found["differences"]:
        if (difference["kind"], difference["change"]) == ("scorer", "changed"):
            yield (
                f"The scorer {difference['name']} went from version {difference['baseline']} to "
                f"{difference['candidate']}, so a change may not be the agent's."
            )
    if found["unnamed"]:
        yield "Some results have no case id, and were paired in the order of their upload."


def _add_aliases(conn: Connection, sides: Sides, named: Sequence[CaseName]) -> None:
    cases.add_aliases(conn, sides.baseline if sides.baseline.dataset_id else sides.candidate, named)


def _side(experiment: ExperimentRow) -> Side:
    summary = summary_of(experiments.view(experiment))
    return {
        "experiment_id": experiment.id,
        "name": experiment.title,
        "status": experiment.status,
        "trials": experiment.done,
        "errors": summary["errors"] if experiment.summary else None,
        "cost_usd": thresholds.total_cost_usd(summary),
        "latency_p50_s": thresholds.latency_s(summary, "p50"),
        "latency_p90_s": thresholds.latency_s(summary, "p90"),
    }
