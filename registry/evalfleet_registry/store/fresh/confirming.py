"""The verdict of a run that has all its results, once fresh trials have decided what its tests could not."""

from evalfleet_core.fresh import confirming
from evalfleet_core.fresh.model import Confirmation
from evalfleet_core.fresh.trials import CannotRun
from evalfleet_core.gates.regression import Pairs
from evalfleet_core.model.verdict import Verdict
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.fresh.drawing import Drawer
from evalfleet_registry.store.fresh.sides import Pair, falls
from evalfleet_registry.store.reports.findings import Findings, findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.verdicts import judging

_CASES_READ = 4 * confirming.MAX_CASES


def verdict_of(database: Database, experiment: ExperimentRow) -> Verdict | None:
    """Judge the experiment as completed, or start the fresh trials that this takes and raise `Pending`."""
    with database.read() as conn:
        if (baseline := judging.pinned_baseline(conn, experiment)) is None:
            return judging.verdict_alone(conn, experiment)
    sides, terms = Sides(baseline, experiment), judging.pinned_terms(experiment)
    found = findings(database, sides, terms.gates.get("anchor", ()))
    confirmation = _confirmation(database, sides, found, terms)
    with database.read() as conn:
        return judging.judged(conn, sides, found, terms._replace(confirmation=confirmation)).verdict


def _confirmation(
    database: Database, sides: Sides, found: Findings, terms: judging.Terms
) -> Confirmation | None:
    gates, candidate = terms.gates, sides.candidate
    if candidate.is_sample or not found["ranked"]["regressed"]:
        return None
    blank = confirming.skipped(sides.baseline.id, tolerance := gates.get("tolerance", 0))
    with database.read() as conn:
        by_tests = judging.judged(conn, sides, found, terms._replace(confirmation=blank))
    scores, drift = (
        {name: Pairs.restored(state) for name, state in own.items()}
        for own in (found["pairs"], found["drift"])
    )
    blank["scores"] = confirming.in_doubt(by_tests.step, scores, tolerance)
    try:
        if not gates.get("confirm", True):
            raise CannotRun("It was run with --no-confirm.")
        pair = Pair(database, sides)
        if by_tests.verdict["result"] != "pass":
            return blank
        pair.require_alike(blank["scores"])
    except CannotRun as error:
        return confirming.unconfirmed(blank, str(error)) if blank["scores"] else None
    if not blank["scores"]:
        return None
    with database.read() as conn:
        fallen = falls(
            conn, sides, gates.get("anchor", ()), found["ranked"]["regressed"][:_CASES_READ], blank["scores"]
        )
    draw, budget = Drawer(database, candidate, pair, "confirm"), confirming.most_trials(candidate.total)
    confirmation = confirming.confirm(blank, fallen, scores, budget, gates.get("alarm_share", 1), draw, drift)
    with database.read() as conn:
        cases.add_aliases(conn, candidate, confirmation["cases"])
    return {**confirmation, **draw.spent()}
