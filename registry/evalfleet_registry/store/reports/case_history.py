"""One case, across its trials and across the runs of its eval."""

from typing import NamedTuple

from sqlalchemy import Connection, select

from evalfleet_core.gates.findings import case_mean
from evalfleet_core.model.results import Measurements, Result
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store import schema
from evalfleet_registry.store.experiments import cases, listing, results, tally
from evalfleet_registry.store.experiments.rows import ExperimentRow


class Trial(NamedTuple):
    number: int
    trial: int
    marks: Measurements


class CaseRun:
    """A case's finished trials in one experiment. `reference` is its id, or its alias in a dataset."""

    def __init__(self, conn: Connection, experiment: ExperimentRow, reference: str) -> None:
        self.experiment = experiment
        self.case_id = cases.id_of(conn, experiment, reference)
        self.owners = tally.owners(experiment.tally, experiment.scorers)
        c = schema.results.c
        query = select(c.number, c.trial, c.marks)
        rows = conn.execute(query.where(c.experiment_key == experiment.key, results.of_case(self.case_id)))
        self.trials = sorted((Trial(*row) for row in rows), key=lambda row: row.trial)

    def mean(self, name: str) -> float | None:
        return case_mean([row.marks for row in self.trials], name, self.owners)[0]

    def find(self, trial: int | None) -> Trial:
        """Without `trial`, the first that has a result."""
        for row in self.trials:
            if trial in (None, row.trial):
                return row
        which = "" if trial is None else f" for trial {trial}"
        yet = " yet" if self.experiment.status == "running" else ""
        raise NotFound(f"Case {self.case_id!r} has no result{which} in {self.experiment.id}{yet}.")

    def result(self, conn: Connection, trial: Trial) -> Result:
        found, _ = results.page(conn, self.experiment.key, trial.number - 1, 1, failed=False, case_id=None)
        cases.add_aliases(conn, self.experiment, found)
        return found[0]


def earlier_runs(conn: Connection, experiment: ExperimentRow, case_id: str, limit: int) -> list[CaseRun]:
    """The case in the last `limit` earlier runs of the same eval, newest first, less those that lack it."""
    same_eval = listing.Filter(name=experiment.title)
    earlier = listing.cursor_page(conn, experiment.workspace_id, same_eval, experiment.key, limit)
    return [run for row in earlier if (run := CaseRun(conn, row, case_id)).trials]
