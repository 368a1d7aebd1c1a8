"""An experiment's breakdown: stored with the summary once it has ended, and derived on request until then."""

from contextlib import suppress
from typing import Any, NamedTuple, cast

from sqlalchemy import Connection, Select, select

from evalfleet_core.analysis.breakdown import break_down
from evalfleet_core.analysis.slices import Label
from evalfleet_registry.store.db.database import Database, DiskFull, upsert
from evalfleet_registry.store.experiments import cases, results, spending, tally
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import labels as breakdown_labels
from evalfleet_registry.store.schema.evidence import breakdowns

_TRIALS_READ_UNDER_LOCK = 5000


class Figures(NamedTuple):
    summary: dict[str, Any]
    breakdown: dict[str, Any]


def derive(conn: Connection, experiment: ExperimentRow, by: str | None = None) -> Figures:
    """Reads every result once."""
    upcoming = breakdown_labels.in_order(conn, experiment.key)

    def labels_of(wanted: str) -> tuple[Label, ...]:
        for case_id, labels in upcoming:
            if case_id == wanted:
                return labels
        return ()

    owners = tally.owners(experiment.tally, experiment.scorers)
    return completed(
        conn, experiment, *break_down(results.measurements(conn, experiment.key), owners, labels_of, by)
    )


def completed(
    conn: Connection, experiment: ExperimentRow, summary: dict[str, Any], document: dict[str, Any]
) -> Figures:
    """With what the results' measurements cannot give."""
    named = [example for group in document["errors"]["groups"] for example in group["examples"]]
    cases.add_aliases(conn, experiment, named + document["flaky"]["cases"])
    return Figures(summary | spending.summary(experiment.tally), document)


def read(conn: Connection, experiment: ExperimentRow, by: str | None = None) -> dict[str, Any]:
    """With `by`, only that key's slices, even if the stored breakdown had to leave them out."""
    stored = kept(conn, experiment)
    if stored is not None and by is None:
        return stored
    if stored is not None and by in stored["slices"] and by not in stored["unsliced"]:
        return stored | {"slices": {by: stored["slices"][by]}, "unsliced": {}}
    return derive(conn, experiment, by).breakdown


def keep(conn: Connection, experiment: ExperimentRow, figures: Figures) -> None:
    """For an experiment that can get no more results."""
    row = {"experiment_key": experiment.key, "document": figures.breakdown}
    conn.execute(upsert(conn, breakdowns).on_conflict_do_nothing(), row)
    if experiment.summary is None:
        experiments.change(conn, experiment, summary=figures.summary)


def keep_if_small(conn: Connection, experiment: ExperimentRow) -> None:
    """For one that fails within a writer's transaction. A large one is left to `settle`, which holds no lock."""
    if experiment.done <= _TRIALS_READ_UNDER_LOCK:
        keep(conn, experiment, derive(conn, experiment))


def settle(database: Database, workspace_id: str, experiment_id: str) -> None:
    """Store the figures of an experiment that has ended without them. They can always be derived instead."""
    with database.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace_id)
        if experiment.status == "running" or conn.scalar(select(_query(experiment).exists())):
            return
        figures = derive(conn, experiment)
    with suppress(DiskFull), database.write() as conn:
        keep(conn, experiment, figures)


def kept(conn: Connection, experiment: ExperimentRow) -> dict[str, Any] | None:
    return cast(dict[str, Any] | None, conn.scalar(_query(experiment)))


def _query(experiment: ExperimentRow) -> Select[Any]:
    return select(breakdowns.c.document).where(breakdowns.c.experiment_key == experiment.key)
