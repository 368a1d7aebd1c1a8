"""The routes for experiments and their results, whether the fleet runs them or an outside harness does.

The Atlan protocol has one result for each case, so the fleet's repeated trials appear as cases `ID#TRIAL`.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import TypeAdapter

from evalfleet_core.model.scalars import Status, SubjectKind
from evalfleet_registry.atlan import protocol
from evalfleet_registry.atlan.datasets import snapshot
from evalfleet_registry.atlan.protocol import Artifact, Bulk, Listed, OffsetPage, Search, Slots
from evalfleet_registry.http.dependencies import Store, Workspace, WorkspaceHeader
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.artifacts import ArtifactRow, Key, Object, Window, WorkspaceId
from evalfleet_registry.store.db.database import Connection
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.outside import experiments as outside
from evalfleet_registry.store.outside import results
from evalfleet_registry.store.outside.experiments import ExperimentPatch, NewExperiment
from evalfleet_registry.store.outside.results import VALUES, NewResult, Sent, StoredResult

router = APIRouter(prefix="/eval/v1/experiments", tags=["experiments"])
results_router = APIRouter(prefix="/eval/v1/experiments/{experiment_id}/results", tags=["results"])
outside_router = APIRouter(prefix="/fleet/v1/outside", tags=["fleet"])
"""What evalfleet's own client adds to the protocol: a start that is safe to repeat, and no dataset's snapshot."""

_Config = Annotated[str | None, Query(description="`key:value,key:value`, all of which must match.")]
_NEW_RESULT = TypeAdapter(NewResult)


class Experiment(NewExperiment, Artifact, total=False):
    """An experiment. Only a request for one experiment gives its `dataset_snapshot`."""

    dataset_snapshot: Object


class Result(NewResult, Artifact):
    experiment_id: str


@router.post("", status_code=201, response_model=Experiment)
def create_experiment(store: Store, header: WorkspaceHeader, new: NewExperiment) -> Response:
    workspace = protocol.workspace_of(new["workspace_id"], header)
    with store.write() as conn:
        experiment = outside.create(conn, workspace, new)
    with store.read() as conn:
        return json_response(_full_view(conn, experiment), 201)


@router.get("", response_model=OffsetPage[Experiment])
def list_experiments(
    store: Store,
    header: WorkspaceHeader,
    window: Listed,
    workspace_id: WorkspaceId | None = None,
    dataset_id: Key | None = None,
    subject_kind: SubjectKind | None = None,
    subject_id: Key | None = None,
    experiment_status: Status | None = None,
    baseline_experiment_id: Key | None = None,
    config: _Config = None,
) -> Response:
    wanted = listing.Filter(
        dataset_id=dataset_id,
        subject_kind=subject_kind,
        subject_id=subject_id,
        status=experiment_status,
        baseline_experiment_id=baseline_experiment_id,
        config=listing.parse_config(config),
    )
    return _experiments_page(store, protocol.workspace_of(workspace_id, header), wanted, window)


@router.post("/search", response_model=OffsetPage[Experiment])
def search_experiments(store: Store, header: WorkspaceHeader, search: Search) -> Response:
    workspace, window = protocol.workspace_of(search.get("workspace_id"), header), protocol.window_of(search)
    return _experiments_page(store, workspace, listing.Filter(text=search.get("query")), window)


@router.get("/{experiment_id}", response_model=Experiment)
def get_experiment(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    with store.read() as conn:
        return json_response(_full_view(conn, experiments.get(conn, experiment_id, workspace)))


@router.patch("/{experiment_id}", response_model=Experiment)
def update_experiment(
    store: Store, workspace: Workspace, experiment_id: str, patch: ExperimentPatch
) -> Response:
    """Change an experiment. A status of `completed` or `failed` derives its summary and freezes it."""
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        return json_response(_experiment_view(outside.edit(conn, experiment, patch)))


@router.post("/{experiment_id}/archive", response_model=Experiment)
def archive_experiment(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        return json_response(_experiment_view(outside.archive(conn, experiment)))


@results_router.post("", status_code=201, response_model=Result)
def create_result(store: Store, workspace: Workspace, experiment_id: str, new: NewResult) -> Response:
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        with results.uploading(conn, experiment) as upload:
            return json_response(_add_result(upload, experiment, new), 201)


@results_router.post("/bulk", status_code=207, response_model=Slots)
def create_results(store: Store, workspace: Workspace, experiment_id: str, body: Bulk[NewResult]) -> Response:
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        with results.uploading(conn, experiment) as upload:
            return protocol.answer_bulk(body, _NEW_RESULT, "result", partial(_add_result, upload, experiment))


@results_router.get("", response_model=OffsetPage[Result])
def list_results(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    window: Listed,
    case_id: str | None = None,
    dataset_record_id: Key | None = None,
    session_id: Key | None = None,
) -> Response:
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
        case = None if case_id is None else _case_and_trial(experiment, case_id)
        page = results.page(
            conn, experiment, window, case=case, record_id=dataset_record_id, session_id=session_id
        )
    return protocol.answer_page(page, window, partial(_result_view, experiment))


@results_router.get("/{result_id}", response_model=Result)
def get_result(store: Store, workspace: Workspace, experiment_id: str, result_id: str) -> Response:
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
        found = re.fullmatch(f"{_result_id_prefix(experiment)}([0-7][0-9a-f]{{7}})", result_id)
        row = results.get(conn, experiment, int(found[1], 16)) if found else None
    if row is None:
        raise NotFound(f"{experiment.id} has no result {result_id!r}.")
    return json_response(_result_view(experiment, row))


@outside_router.post("")
def start_outside_experiment(store: Store, header: WorkspaceHeader, new: NewExperiment) -> Response:
    """Start an experiment. A name that exists is taken for a repeat of the request, so the client makes it random."""
    with store.write() as conn:
        return _opened(outside.create_once(conn, protocol.workspace_of(new["workspace_id"], header), new))


@outside_router.get("/{experiment_id}")
def open_outside_experiment(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
    outside.require_running(experiment)
    return _opened(experiment)


def _opened(experiment: ExperimentRow) -> Response:
    outside.require_outside(experiment)
    pinned = {"dataset_id": experiment.dataset_id, "dataset_revision": experiment.dataset_revision}
    return json_response({"experiment_id": experiment.id, "config": experiment.config, **pinned})


def _experiments_page(store: Store, workspace: str, wanted: listing.Filter, window: Window) -> Response:
    with store.read() as conn:
        page = listing.offset_page(conn, workspace, wanted, window)
    return protocol.answer_page(page, window, _experiment_view)


def _experiment_view(row: ExperimentRow) -> Object:
    summaries = (row.summary, row.reported_summary)
    return protocol.view(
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
    """Add what is too costly for a list: the snapshot, and the summary of a run that was cut short."""
    view = _experiment_view(row)
    if row.status != "running" and row.summary is None:
        derived = experiments.derive_summary(conn, row)
        view["summary"] = derived | (row.reported_summary or {}) | {"scores": derived["scores"]}
    if row.dataset_id is not None and row.dataset_revision is not None:
        view["dataset_snapshot"] = snapshot(conn, row.workspace_id, row.dataset_id, row.dataset_revision)
    return view


def _add_result(upload: results.Upload, experiment: ExperimentRow, new: NewResult) -> Object:
    protocol.workspace_of(new["workspace_id"], experiment.workspace_id)
    return _result_view(experiment, upload.add(new))


def _result_id_prefix(experiment: ExperimentRow) -> str:
    """Return the start of a result's id. Its number follows, so no id need be stored."""
    return f"{results.KIND}_{experiment.id[-18:]}"


def _has_trials(experiment: ExperimentRow) -> bool:
    return experiment.plan is not None and experiment.plan["trials"] > 1


def _case_and_trial(experiment: ExperimentRow, case_id: str) -> tuple[str, int]:
    if not _has_trials(experiment):
        return case_id, 0
    found = re.fullmatch(r"(.*)#(0|[1-9][0-9]{0,8})", case_id, re.DOTALL)
    return (found[1], int(found[2])) if found else (case_id, -1)


def _result_view(experiment: ExperimentRow, row: StoredResult) -> Object:
    result: Mapping[str, Any] = row.result
    sent = row.sent or _as_if_sent(experiment, result)
    values: Object = {
        key: {"value": result[key]} if key in sent["wrapped"] else result[key] for key in VALUES
    }
    artifact = ArtifactRow(
        key=row.number,
        id=f"{_result_id_prefix(experiment)}{row.number:08x}",
        name=row.name or f"{experiment.id.replace('_', '-')}-case-{row.number + 1}",
        workspace_id=experiment.workspace_id,
        archived=experiment.archived,
        created_at=row.created_at,
        updated_at=row.created_at,
        envelope=sent["envelope"],
    )
    return protocol.view(
        results.KIND,
        artifact,
        experiment_id=experiment.id,
        case_id=f"{row.case_id}#{result['trial']}" if _has_trials(experiment) else row.case_id,
        dataset_record_id=result["dataset_record_id"],
        error=result["error"],
        trace_id=result["trace_id"],
        session_id=row.session_id,
        **values,
        **sent["as_sent"],
    )


def _as_if_sent(experiment: ExperimentRow, result: Mapping[str, Any]) -> Sent:
    """Return what an outside harness would have sent beside a result of the fleet's."""
    trial = {name: result[name] for name in ("case_id", "trial", "outcome", "attempts")}
    metadata: Object = {"evalfleet": trial}
    if result["scorer_errors"]:
        metadata["atlan_eval"] = {"scorer_errors": result["scorer_errors"]}
    pinned = {scorer["name"]: scorer for scorer in experiment.scorers}
    attributed = [
        {"scorer_id": scorer["scorer_id"], "scorer_version": scorer["version"], "axis": name, "score": score}
        for name, score in result["scores"].items()
        if (scorer := pinned.get(experiment.tally["owners"].get(name, name)))
    ]
    return {
        "envelope": {"source_type": "local", "source_metadata": metadata},
        "wrapped": [name for name in VALUES if not isinstance(result[name], dict | None)],
        "as_sent": {
            "scores": result["scores"],
            "scorer_scores": attributed,
            "duration_ms": round(result["duration_s"] * 1000),
        },
    }
