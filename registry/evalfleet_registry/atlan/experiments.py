"""Experiments, whether the fleet runs them or an outside client does."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from sqlalchemy import Connection
from typing_extensions import TypedDict

from evalfleet_core.model.scalars import Status
from evalfleet_registry.atlan import datasets, envelope, pages
from evalfleet_registry.atlan.envelope import Artifact, ArtifactPatch, Key, NewArtifact, Object, WorkspaceId
from evalfleet_registry.http.dependencies import Store, Workspace, WorkspaceHeader
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store import artifacts, schema
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.outside import experiments as outside

router = APIRouter(prefix="/eval/v1/experiments", tags=["experiments"])

SubjectKind = Literal["agent", "harness", "skill"]


class _State(TypedDict, total=False):
    experiment_status: Status | None
    summary: Object | None


class _Fields(_State, total=False):
    dataset_id: Key | None
    subject_kind: SubjectKind | None
    subject_id: Key | None
    baseline_experiment_id: Key | None
    config: Object | None


class NewExperiment(NewArtifact, _Fields):
    pass


class ExperimentPatch(ArtifactPatch, _State):
    pass


class Experiment(Artifact, _Fields, total=False):
    dataset_snapshot: Object


@router.post("", status_code=201, response_model=Experiment)
def create_experiment(store: Store, header: WorkspaceHeader, new: NewExperiment) -> Response:
    workspace = envelope.workspace_of(new["workspace_id"], header)
    with store.write() as conn:
        experiment = outside.create(conn, workspace, new, envelope.described(new))
    with store.read() as conn:
        return json_response(_full_view(conn, experiment), 201)


@router.get("", response_model=pages.OffsetPage[Experiment])
def list_experiments(
    store: Store,
    header: WorkspaceHeader,
    window: pages.Listed,
    workspace_id: WorkspaceId | None = None,
    dataset_id: Key | None = None,
    subject_kind: SubjectKind | None = None,
    subject_id: Key | None = None,
    experiment_status: Status | None = None,
    baseline_experiment_id: Key | None = None,
    config: Annotated[
        str | None, Query(description="`key:value,key:value`, all of which must match.")
    ] = None,
) -> Response:
    wanted = listing.Filter(
        dataset_id=dataset_id,
        subject_kind=subject_kind,
        subject_id=subject_id,
        status=experiment_status,
        baseline_experiment_id=baseline_experiment_id,
        config=listing.parse_config(config),
    )
    with store.read() as conn:
        page = listing.offset_page(conn, envelope.workspace_of(workspace_id, header), wanted, window)
    return pages.answer(page, window, _view)


@router.post("/search", response_model=pages.OffsetPage[Experiment])
def search_experiments(store: Store, header: WorkspaceHeader, search: pages.Search) -> Response:
    workspace, window = envelope.workspace_of(search.get("workspace_id"), header), pages.searched(search)
    with store.read() as conn:
        page = listing.offset_page(conn, workspace, listing.Filter(text=search.get("query")), window)
    return pages.answer(page, window, _view)


@router.get("/{experiment_id}", response_model=Experiment)
def get_experiment(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    with store.read() as conn:
        return json_response(_full_view(conn, experiments.get(conn, experiment_id, workspace)))


@router.patch("/{experiment_id}", response_model=Experiment)
def update_experiment(
    store: Store, workspace: Workspace, experiment_id: str, patch: ExperimentPatch
) -> Response:
    """Setting `experiment_status` to `completed` or `failed` derives the summary and freezes the experiment."""
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        return json_response(
            _view(outside.patch(conn, experiment, patch, envelope.patched(experiment, patch)))
        )


@router.post("/{experiment_id}/archive", response_model=Experiment)
def archive_experiment(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        return json_response(_view(artifacts.archive(conn, schema.experiments, experiment)))


def _view(row: ExperimentRow) -> Object:
    summaries = (row.summary, row.reported_summary)
    return envelope.view(
        outside.KIND,
        row,
        display_name=(row.envelope or {}).get("display_name", row.title),
        experiment_status=row.status,
        config=row.config,
        summary=None if summaries == (None, None) else (row.summary or {}) | (row.reported_summary or {}),
        dataset_id=row.dataset_id,
        subject_kind=row.subject_kind,
        subject_id=row.subject_id,
        baseline_experiment_id=row.baseline_experiment_id,
    )


def _full_view(conn: Connection, row: ExperimentRow) -> Object:
    """With what is too costly for a list: the snapshot, and the summary of a run that was cut short."""
    view = _view(row)
    if row.status != "running" and row.summary is None:
        derived = experiments.derive_summary(conn, row)
        view["summary"] = derived | (row.reported_summary or {}) | {"scores": derived["scores"]}
    if row.dataset_id is not None:
        view["dataset_snapshot"] = datasets.snapshot(conn, row.dataset_id, row.dataset_revision)
    return view
