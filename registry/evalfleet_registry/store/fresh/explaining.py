"""Explaining a completed experiment, one step for each request. The caller drives the fresh trials in between."""

from collections.abc import Iterator

from sqlalchemy import Connection

from evalfleet_core.fresh import explaining
from evalfleet_core.fresh.model import Explaining, Explanation
from evalfleet_core.fresh.trials import CannotRun, Fall
from evalfleet_core.gates import differences
from evalfleet_core.model.experiments import Takeover
from evalfleet_registry.refusals import Invalid
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import cases, listing, packages
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.fresh import rows as fresh
from evalfleet_registry.store.fresh import waiting
from evalfleet_registry.store.fresh.drawing import Apart, Drawer, Pending
from evalfleet_registry.store.fresh.sides import Pair, falls
from evalfleet_registry.store.reports.findings import findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.verdicts import judging
from evalfleet_registry.store.verdicts.history import History

_CASES_READ = 500
_PACKAGES_NAMED = 10


def step(
    database: Database, workspace_id: str, experiment_id: str, number: int, driver: Takeover, within_run: bool
) -> Explaining:
    """Go on with the explanation of that number.

    The driver's cap is on the explanation's own cost. With `within_run` the experiment's cap holds, on all of it.
    """
    with database.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace_id)
    sides = Sides(_baseline(database, experiment), experiment)
    try:
        pair = Pair(database, sides)
        sample, changes = _sample(database, sides, pair), pair.changes()
    except CannotRun as error:
        raise Invalid(f"{experiment.id} cannot be explained. {error}", "cannot_explain") from None
    size = len(sample), len(changes)
    state = Explaining(
        most_trials=explaining.most_trials(*size), cases=size[0], changes=size[1], waiting_for=[]
    )
    if experiment.explanation and experiment.explanation["number"] >= number:
        return {**state, "explanation": experiment.explanation}
    with database.write() as conn:
        waiting.give_up_if_hopeless(conn, fresh.of(conn, experiment, "running"))
        cap_usd = experiment.max_cost_usd if within_run else driver.get("max_cost_usd")
        if within_run and cap_usd is not None:
            cap_usd -= fresh.whole_cost_usd(conn, experiment)
    draw = Drawer(database, experiment, pair, f"explain {number}", Apart(driver, cap_usd, not within_run))
    try:
        finding = explaining.explain(sample, changes, draw)
    except Pending as pending:
        return {**state, "waiting_for": pending.experiment_ids}
    explanation: Explanation = {
        **finding,
        **draw.spent(),
        "baseline": pair.baseline.id,
        "candidate": pair.candidate.id,
        "number": number,
    }
    with database.write() as conn:
        cases.add_aliases(conn, experiment, explanation["cases"])
        if finding["cause"] in ("outside", "unknown") and draw.used and draw.used[0].status == "completed":
            explanation["notes"] = [*_changed_outside(conn, pair.baseline, draw.used[0]), *finding["notes"]]
        experiments.change(conn, experiments.get(conn, experiment.id, lock=True), explanation=explanation)
    return {**state, "explanation": explanation}


def _baseline(database: Database, experiment: ExperimentRow) -> ExperimentRow:
    """Return the run that it is worse than: its baseline, or after a slow drift the first of its anchor."""
    if experiment.status != "completed" or experiment.parent_id:
        state = "is fresh trials" if experiment.parent_id else "did not complete"
        raise Invalid(f"{experiment.id} {state}, so it has no regression to explain.", "cannot_explain")
    gates, failed = (
        judging.pinned_terms(experiment).gates,
        experiment.verdict["failed"] if experiment.verdict else [],
    )
    with database.read() as conn:
        if (
            "drift" in failed
            and "step" not in failed
            and (anchor := listing.remaining(conn, gates["anchor"]))
        ):
            return anchor[0]
        if baseline := judging.pinned_baseline(conn, experiment):
            return baseline
    if deleted := gates.get("baseline"):
        raise Invalid(f"{deleted}, the baseline of {experiment.id}, has been deleted.", "cannot_explain")
    if held := History(database, experiment.workspace_id, experiment.title).previous_of(experiment):
        return held.baseline
    raise Invalid(
        f"{experiment.id} has no baseline, and no run of its eval passed before it.", "cannot_explain"
    )


def _sample(database: Database, sides: Sides, pair: Pair) -> list[Fall]:
    """Return a fall each of a few cases: those that fresh trials confirmed, or else the worst of a failed score."""
    candidate, found = sides.candidate, findings(database, sides)
    terms = judging.pinned_terms(candidate)
    with database.read() as conn:
        rows = judging.judged(conn, sides, found, terms).step
        compared = [name for name, row in rows.items() if row["verdict"] != "error" and row["regressed"]]
        scores = [name for name in compared if rows[name]["verdict"] == "regression"] or compared
        pair.require_alike(scores)
        confirmation = candidate.verdict.get("confirmation") if candidate.verdict else None
        confirmed = (
            [case["case_id"] for case in confirmation["cases"] if case["confirmed"]] if confirmation else []
        )
        case_ids = confirmed or found["ranked"]["regressed"][:_CASES_READ]
        # The anchor is left out: deleting one of its runs between two steps would change the sample.
        fallen = falls(conn, sides, (), list(dict.fromkeys(case_ids)), scores)
    by_case: dict[str, Fall] = {}
    for fall in fallen:
        by_case.setdefault(fall.case_id, fall)
    if not by_case:
        raise CannotRun(f"No case is worse in it than in {sides.baseline.id}.")
    return list(by_case.values())[: explaining.SAMPLED_CASES]


def _changed_outside(conn: Connection, then: ExperimentRow, now: ExperimentRow) -> Iterator[str]:
    """Name what differs between the baseline as it ran, and its own code today."""
    old, new = _models(then), _models(now)
    if old and new - old:
        added, gone = (", ".join(sorted(names)) for names in (new - old, old - new or old))
        yield f"The provider now answers as {added}, and was {gone}."
    versions = differences.of_packages(
        *(packages.used(conn, run.key, run.summary).values() for run in (then, now))
    )
    for row in versions[:_PACKAGES_NAMED]:
        yield f"The package {row['name']} is now {row['candidate'] or 'absent'}, and was {row['baseline'] or 'absent'}."
    if (more := len(versions) - _PACKAGES_NAMED) > 0:
        yield f"{more:,} more packages differ."


def _models(run: ExperimentRow) -> set[str]:
    usages = (run.summary["usage"], run.summary.get("scorer_usage")) if run.summary else ()
    return {name for usage in usages if usage for name in usage.get("models", {})}
