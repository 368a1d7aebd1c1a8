"""The cases that failed or regressed in an experiment, which a later run may select."""

from collections.abc import Sequence

from evalfleet_core.analysis.scores import is_failing
from evalfleet_core.base.batches import batched
from evalfleet_core.model.experiments import Selection
from evalfleet_core.model.results import CaseName
from evalfleet_core.model.selection import Trouble, trouble_in
from evalfleet_core.wording import case_name
from evalfleet_registry.refusals import Invalid
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import cases, results
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports.findings import findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.verdicts import judging
from evalfleet_registry.store.verdicts.history import History

_NAMES_PER_QUERY = 1000


def among(database: Database, workspace_id: str, selection: Selection) -> set[str] | None:
    """Return the cases to which a selection's `failing` or `regressed` narrows it, if it has either."""
    if (trouble := trouble_in(selection)) is None:
        return None
    return {name for one in selection[trouble] for name in case_names(database, workspace_id, one, trouble)}


def case_names(database: Database, workspace_id: str, experiment_id: str, trouble: Trouble) -> list[str]:
    """Name each such case as its file does."""
    with database.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace_id)
    if experiment.status == "running":
        raise Invalid(
            f"{experiment.id} has not ended, so its {trouble} cases are not all known. Finish it with "
            f"`evalfleet resume {experiment.id}`, or end it with `evalfleet cancel {experiment.id}`."
        )
    case_ids = _failing(database, experiment) if trouble == "failing" else _regressed(database, experiment)
    named: list[CaseName] = [{"case_id": case_id} for case_id in case_ids]
    with database.read() as conn:
        for batch in batched(named, lambda _: 1, _NAMES_PER_QUERY):
            cases.add_aliases(conn, experiment, batch)
    return list(map(case_name, named))


def _failing(database: Database, experiment: ExperimentRow) -> Sequence[str]:
    scores = experiment.scores
    with database.read() as conn:
        trials = results.measurements(conn, experiment.key)
        return list({case_id: None for case_id, trial in trials if is_failing(trial, scores)})


def _regressed(database: Database, experiment: ExperimentRow) -> Sequence[str]:
    """Compare with the baseline that the experiment pinned, or else with the one that `previous` is for it."""
    if experiment.status != "completed":
        raise Invalid(f"{experiment.id} failed, so it was compared with nothing. Use --failing.")
    with database.read() as conn:
        baseline = judging.pinned_baseline(conn, experiment)
    if baseline is None and (deleted := judging.pinned_terms(experiment).gates.get("baseline")):
        raise Invalid(f"{deleted}, the baseline of {experiment.id}, has been deleted. Use --failing.")
    if baseline is None:
        held = History(database, experiment.workspace_id, experiment.title).previous_of(experiment)
        if held is None:
            raise Invalid(
                f"{experiment.id} has no baseline, and no run of its eval passed before it. Use --failing.",
                "no_baseline",
            )
        baseline = held.baseline
    return findings(database, Sides(baseline, experiment))["ranked"]["regressed"]
