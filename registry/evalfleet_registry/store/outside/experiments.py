"""Experiments that an outside harness runs. They have no plan and are never sealed, so no worker sees them."""

from contextlib import suppress
from typing import Any

from sqlalchemy import Connection
from typing_extensions import TypedDict

from evalfleet_core.model.experiments import Failure, PinnedScorer, ScorerSpec
from evalfleet_core.model.scalars import Status, SubjectKind
from evalfleet_core.secrets.config import masked
from evalfleet_registry.refusals import Conflict, Invalid, NotFound
from evalfleet_registry.store import artifacts, schema
from evalfleet_registry.store.artifacts import ArtifactPatch, Key, NewArtifact, Object
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.db.database import now
from evalfleet_registry.store.experiments import scorers, tally, webhooks
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import breakdown
from evalfleet_registry.store.verdicts import judging

KIND = "experiment"
_TITLE_CHARS = 500


class _State(TypedDict, total=False):
    """The part of an experiment that changes as it runs."""

    experiment_status: Status | None
    summary: Object | None


class NewExperiment(NewArtifact, _State, total=False):
    """A request to start an experiment, or to import one that has ended."""

    dataset_id: Key | None
    subject_kind: SubjectKind | None
    subject_id: Key | None
    baseline_experiment_id: Key | None
    config: Object | None


class ExperimentPatch(ArtifactPatch, _State):
    """A request to relabel or to end an experiment."""


def create(conn: Connection, workspace_id: str, new: NewExperiment) -> ExperimentRow:
    envelope = artifacts.envelope_of(new)
    baseline, dataset_id, revision = new.get("baseline_experiment_id"), new.get("dataset_id"), None
    if baseline is not None and not artifacts.find(conn, schema.experiments, workspace_id, id=baseline):
        raise Invalid(f"The baseline {baseline!r} is not an experiment in {workspace_id}.")
    if dataset_id is not None:
        dataset = datasets.get(conn, workspace_id, dataset_id)
        datasets.require_active(dataset)
        revision = dataset.revision
    columns: dict[str, Any] = {
        "envelope": envelope,
        "title": _title(new["name"], envelope),
        "status": "running",
        "config": masked(new.get("config") or {}),
        "reported_summary": new.get("summary"),
        "subject_kind": new.get("subject_kind"),
        "subject_id": new.get("subject_id"),
        "baseline_experiment_id": baseline,
        "dataset_id": dataset_id,
        "dataset_revision": revision,
        "driver": "outside",
        "scorers": [],
        "tally": tally.empty(),
    }
    row = artifacts.create(conn, schema.experiments, KIND, workspace_id, new["name"], **columns)
    experiment, status = ExperimentRow.of(row), new.get("experiment_status") or "running"
    return experiment if status == "running" else _end(conn, experiment, status, imported=True)


def create_once(conn: Connection, workspace_id: str, new: NewExperiment) -> ExperimentRow:
    """Create an experiment, or return the one that has its name already."""
    try:
        return create(conn, workspace_id, new)
    except Conflict:
        if earlier := artifacts.find(conn, schema.experiments, workspace_id, name=new["name"]):
            return ExperimentRow.of(earlier)
        raise


def edit(conn: Connection, experiment: ExperimentRow, patch: ExperimentPatch) -> ExperimentRow:
    """Apply a patch to an experiment that is locked."""
    require_running(experiment)
    status = patch.get("experiment_status") or "running"
    if status != "running" or "summary" in patch:
        require_outside(experiment)
    name, envelope = patch.get("name") or experiment.name, artifacts.patched(experiment.envelope, patch)
    title = _title(name, envelope) if experiment.driver == "outside" else experiment.title
    summary = patch.get("summary", experiment.reported_summary)
    edited = _change(conn, experiment, name=name, envelope=envelope, title=title, reported_summary=summary)
    return edited if status == "running" else _end(conn, edited, status, imported=False)


def archive(conn: Connection, experiment: ExperimentRow) -> ExperimentRow:
    return experiment if experiment.archived else _change(conn, experiment, archived=True)


def require_running(experiment: ExperimentRow) -> None:
    if experiment.status != "running":
        raise Conflict(f"{experiment.id} is {experiment.status}, and can no longer change.")


def require_outside(experiment: ExperimentRow) -> None:
    if experiment.driver != "outside":
        raise Conflict(f"{experiment.id} is run by evalfleet, which alone gives it results and ends it.")


def _change(conn: Connection, experiment: ExperimentRow, **columns: Any) -> ExperimentRow:
    return ExperimentRow.of(artifacts.change(conn, schema.experiments, experiment.id, **columns))


def _end(conn: Connection, experiment: ExperimentRow, status: str, *, imported: bool) -> ExperimentRow:
    """Derive the summary and freeze the experiment. An imported one has no results, and keeps its own scores."""
    figures = breakdown.derive(conn, experiment)
    breakdown.keep(conn, experiment, figures)
    derived, reported = figures.summary, experiment.reported_summary or {}
    failure: Failure = {"reason": "Its client marked it as failed.", "case_ids": []}
    if not imported:
        webhooks.owe(conn, experiment.id)
    ended = _change(
        conn,
        experiment,
        status=status,
        finished_at=now(conn),
        failure=failure if status == "failed" else None,
        summary=reported | derived,
        reported_summary=reported if imported else reported | {"scores": derived["scores"]},
        scorers=_cited_scorers(conn, experiment, reported.get("scorers")),
    )
    return _change(conn, ended, verdict=judging.verdict_alone(conn, ended))


def _cited_scorers(conn: Connection, experiment: ExperimentRow, cited: Any) -> list[PinnedScorer]:
    """Return the versions behind the experiment's scores, if its summary cites them as `atlanai` does."""
    pinned: list[PinnedScorer] = []
    for name in experiment.tally["owners"] if isinstance(cited, dict) else ():
        match cited.get(name):
            case {"scorer_id": str(scorer_id), "scorer_version": int(version)} if scorer_id.isidentifier():
                with suppress(NotFound):
                    found = scorers.get(conn, experiment.workspace_id, scorer_id, int(version))
                    spec: ScorerSpec = {"name": name, "digest": found.digest, "source_digest": found.digest}
                    pinned.append({**spec, "scorer_id": found.id, "version": found.ordinal})
    return pinned


def _title(name: str, envelope: Object) -> str:
    """Return the title for a text column, which cannot hold all that a display name may."""
    title: str = envelope.get("display_name") or name
    return title[:_TITLE_CHARS].replace("\0", "?").encode(errors="replace").decode()
