"""Gathering what a verdict is decided from, and storing it."""

from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Connection

from evalfleet_core.fresh.model import Confirmation
from evalfleet_core.gates.regression import Pairs
from evalfleet_core.gates.stopping.looks import final_gates
from evalfleet_core.gates.verdict import Against, Judgement, judge, pinned_gates
from evalfleet_core.model.experiments import Gates
from evalfleet_core.model.verdict import Verdict
from evalfleet_registry.store.db.database import Database, DiskFull
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import differing
from evalfleet_registry.store.reports.findings import Findings, findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.verdicts import lineage

_CASES_NAMED = 5


class Terms(NamedTuple):
    """What a candidate is judged under. Without `max_errors`, it is the one that the candidate pinned.

    Without a `confirmation`, it is the one in the candidate's verdict, if that is of the same baseline and tolerance.
    """

    gates: Gates
    max_errors: str | None = None
    confirmation: Confirmation | None = None


def pinned_terms(experiment: ExperimentRow) -> Terms:
    return Terms(final_gates(pinned_gates(experiments.view(experiment)), experiment.looks))


def pinned_baseline(conn: Connection, experiment: ExperimentRow) -> ExperimentRow | None:
    """Return the baseline that the experiment pinned, or its source where that is a rescore which failed.

    There is none if it has been deleted.
    """
    for baseline in listing.remaining(conn, [pinned_terms(experiment).gates.get("baseline")]):
        return (baseline.status == "failed" and lineage.source_of(conn, baseline)) or baseline
    return None


def judged(conn: Connection, sides: Sides, found: Findings, terms: Terms) -> Judgement:
    """Judge a completed candidate against a completed baseline, given their findings."""
    return _judge(conn, sides.candidate, terms, against(conn, sides, found))


def against(conn: Connection, sides: Sides, found: Findings) -> Against:
    return Against(
        experiments.view(sides.baseline),
        sides.baseline.scores,
        sides.candidate.scores,
        differing.cases(conn, sides, found, _CASES_NAMED, means=False),
        {name: Pairs.restored(state) for name, state in found["pairs"].items()},
        {name: Pairs.restored(state) for name, state in found["drift"].items()},
        found["added_means"],
    )


def verdict_against(database: Database, sides: Sides, terms: Terms) -> Verdict:
    found = findings(database, sides, terms.gates.get("anchor", ()))
    with database.read() as conn:
        return judged(conn, sides, found, terms).verdict


def verdict_alone(conn: Connection, experiment: ExperimentRow) -> Verdict | None:
    """Judge an experiment that has no baseline. One that failed, or was imported with no result, has no verdict."""
    if experiment.status != "completed" or not experiment.done:
        return None
    return _judge(conn, experiment, pinned_terms(experiment), None).verdict


def verdict_of(database: Database, experiment: ExperimentRow) -> Verdict | None:
    """Judge a completed experiment by the gates that it pinned. It may read every result, so hold no lock."""
    with database.read() as conn:
        if (baseline := pinned_baseline(conn, experiment)) is None:
            return verdict_alone(conn, experiment)
    return verdict_against(database, Sides(baseline, experiment), pinned_terms(experiment))


def settled(database: Database, experiment: ExperimentRow) -> ExperimentRow:
    """Return the experiment with its verdict, which one that completed under the first release gets now."""
    if experiment.verdict or experiment.status != "completed" or not experiment.done:
        return experiment
    experiment = experiment._replace(verdict=verdict_of(database, experiment))
    with suppress(DiskFull), database.write() as conn:  # It would come out the same another time.
        experiments.change(conn, experiment, verdict=experiment.verdict)
    return experiment


def _judge(conn: Connection, candidate: ExperimentRow, terms: Terms, against: Against | None) -> Judgement:
    first = lineage.first_try(conn, candidate)
    first_try = experiments.view_with_summary(conn, first) if first else None
    view = experiments.view(candidate)
    stored = candidate.verdict.get("confirmation") if candidate.verdict else None
    asked = against and against.baseline["experiment_id"], terms.gates.get("tolerance", 0)
    if stored and (stored["baseline"], stored["tolerance"]) != asked:
        stored = None
    confirmation = terms.confirmation or stored
    return judge(
        view,
        terms.gates,
        against,
        max_errors=terms.max_errors,
        first_try=first_try,
        confirmation=confirmation,
    )
