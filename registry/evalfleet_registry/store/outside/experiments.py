"""Experiments that an outside client runs. They have no plan and are never sealed, so no worker sees them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection

from evalfleet_core.model.experiments import Failure, PinnedScorer
from evalfleet_registry.refusals import Conflict, Invalid, NotFound
from evalfleet_registry.store import artifacts, schema
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.db.database import now
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments import scorers, tally, webhooks
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import breakdown

KIND = "experiment"
_TITLE_CHARS = 500


def create(
    conn: Connection, workspace_id: str, new: Mapping[str, Any], envelope: Mapping[str, Any]
) -> ExperimentRow:
    baseline, dataset_id = new.get("baseline_experiment_id"), new.get("dataset_id")
    if baseline is not None:
        try:
            experiments.get(conn, baseline, workspace_id)
        except NotFound:
            raise Invalid(f"The baseline {baseline!r} is not an experiment in {workspace_id}.") from None
    experiment = artifacts.create(
        conn,
        schema.experiments,
        KIND,
        workspace_id,
        new["name"],
        envelope,
        title=_title(new["name"], envelope),
        status="running",
        config=new.get("config") or {},
        reported_summary=new.get("summary"),
        subject_kind=new.get("subject_kind"),
        subject_id=new.get("subject_id"),
        baseline_experiment_id=baseline,
        dataset_id=dataset_id,
        dataset_revision=None if dataset_id is None else datasets.pin(conn, workspace_id, dataset_id),
        driver="outside",
        scorers=[],
        tally=tally.empty(),
    )
    status = new.get("experiment_status") or "running"
    return experiment if status == "running" else _end(conn, experiment, status, imported=True)


def patch(
    conn: Connection, experiment: ExperimentRow, changes: Mapping[str, Any], labels: Mapping[str, Any]
) -> ExperimentRow:
    """Change an experiment that is locked. `labels` are its new `name` and `envelope`."""
    require_running(experiment)
    status = changes.get("experiment_status") or "running"
    if status != "running" or "summary" in changes:
        require_outside(experiment)
    columns = dict(labels)
    if experiment.driver == "outside":
        columns["title"] = _title(labels["name"], labels["envelope"])
    if "summary" in changes:
        columns["reported_summary"] = changes["summary"]
    experiment = artifacts.change(conn, schema.experiments, experiment, **columns)
    return experiment if status == "running" else _end(conn, experiment, status, imported=False)


def require_running(experiment: ExperimentRow) -> None:
    if experiment.status != "running":
        raise Conflict(f"{experiment.id} is {experiment.status}, and can no longer change.")


def require_outside(experiment: ExperimentRow) -> None:
    if experiment.driver != "outside":
        raise Conflict(f"{experiment.id} is run by evalfleet, which alone gives it results and ends it.")


def _end(conn: Connection, experiment: ExperimentRow, status: str, *, imported: bool) -> ExperimentRow:
    """An imported run has no results to derive scores from, and keeps those that it came with."""
    figures = breakdown.derive(conn, experiment)
    breakdown.keep(conn, experiment, figures)
    derived = figures.summary
    reported = experiment.reported_summary or {}
    failure: Failure = {"reason": "Its client marked it as failed.", "case_ids": []}
    if not imported:
        webhooks.owe(conn, experiment.id)
    return artifacts.change(
        conn,
        schema.experiments,
        experiment,
        status=status,
        finished_at=now(conn),
        failure=failure if status == "failed" else None,
        summary=reported | derived,
        reported_summary=reported if imported else reported | {"scores": derived["scores"]},
        scorers=_cited_scorers(conn, experiment, reported.get("scorers")),
    )


def _cited_scorers(conn: Connection, experiment: ExperimentRow, cited: Any) -> list[PinnedScorer]:
    """The versions behind the experiment's scores, if its summary cites them as `atlanai` does."""
    pinned: list[PinnedScorer] = []
    for name in experiment.tally["owners"] if isinstance(cited, dict) else ():
        match cited.get(name):
            case {"scorer_id": str(scorer_id), "scorer_version": int(version)} if scorer_id.isidentifier():
                with suppress(NotFound):
                    found = scorers.get(conn, experiment.workspace_id, scorer_id, int(version))
                    pinned.append(
                        {
                            "name": name,
                            "digest": found.digest,
                            "source_digest": found.digest,
                            "scorer_id": found.id,
                            "version": found.ordinal,
                        }
                    )
    return pinned


def _title(name: str, envelope: Mapping[str, Any]) -> str:
    """A display name may hold anything, and a text column may not."""
    title: str = envelope.get("display_name") or name
    return title[:_TITLE_CHARS].replace("\0", "?").encode(errors="replace").decode()
