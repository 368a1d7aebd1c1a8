"""Results. The protocol has one for each case, so a fleet's repeated trials appear as cases `ID#TRIAL`."""

import re
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, NotRequired

from fastapi import APIRouter, Response
from pydantic import Field, StringConstraints, TypeAdapter
from sqlalchemy import Row
from typing_extensions import TypedDict

from evalfleet_registry.atlan import bulk, envelope, pages
from evalfleet_registry.atlan.envelope import Artifact, Key, NewArtifact, Object
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.experiments import results
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.outside import results as outside_results
from evalfleet_registry.store.outside.results import KIND, VALUES

router = APIRouter(prefix="/eval/v1/experiments/{experiment_id}/results", tags=["results"])

Score = Annotated[float, Field(strict=True, ge=-1e100, le=1e100)]
"""On any scale at which sums and variances cannot overflow."""
Reference = Annotated[str, StringConstraints(max_length=500, pattern=r"^[^\x00]*$")]


class ScorerScore(TypedDict):
    scorer_id: Key
    scorer_version: Annotated[int, Field(strict=True, ge=1, le=2**31 - 1)]
    axis: Key
    score: NotRequired[Score | None]


class _Fields(TypedDict, total=False):
    case_id: Key | None
    dataset_record_id: Key | None
    input: Object | None
    expected: Object | None
    output: Object | None
    scores: dict[Key, Score | None] | None
    scorer_scores: list[ScorerScore] | None
    error: str | None
    duration_ms: Annotated[int, Field(strict=True, ge=0, le=10**12)] | None
    trace_id: Reference | None
    session_id: Key | None


class NewResult(NewArtifact, _Fields):
    pass


class Result(Artifact, _Fields):
    experiment_id: str


_NEW_RESULT = TypeAdapter(NewResult)


@router.post("", status_code=201, response_model=Result)
def create_result(store: Store, workspace: Workspace, experiment_id: str, new: NewResult) -> Response:
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        with outside_results.uploading(conn, experiment) as upload:
            return json_response(_add(upload, experiment, new), 201)


@router.post("/bulk", status_code=207, response_model=bulk.Slots)
def create_results(
    store: Store, workspace: Workspace, experiment_id: str, body: bulk.Bulk[NewResult]
) -> Response:
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        with outside_results.uploading(conn, experiment) as upload:
            return bulk.answer(body["items"], _NEW_RESULT, "result", partial(_add, upload, experiment))


@router.get("", response_model=pages.OffsetPage[Result])
def list_results(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    window: pages.Listed,
    case_id: str | None = None,
    dataset_record_id: Key | None = None,
    session_id: Key | None = None,
) -> Response:
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
        case = None if case_id is None else _case_and_trial(experiment, case_id)
        page = outside_results.page(
            conn, experiment, window, case=case, record_id=dataset_record_id, session_id=session_id
        )
    return pages.answer(page, window, partial(_view, experiment))


@router.get("/{result_id}", response_model=Result)
def get_result(store: Store, workspace: Workspace, experiment_id: str, result_id: str) -> Response:
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
        found = re.fullmatch(f"{_id_prefix(experiment)}([0-7][0-9a-f]{{7}})", result_id)
        row = outside_results.get(conn, experiment, int(found[1], 16)) if found else None
    if row is None:
        raise NotFound(f"{experiment.id} has no result {result_id!r}.")
    return json_response(_view(experiment, row))


def _add(upload: outside_results.Upload, experiment: ExperimentRow, new: NewResult) -> Object:
    envelope.workspace_of(new["workspace_id"], experiment.workspace_id)
    return _view(experiment, upload.add(new, envelope.described(new)))


def _id_prefix(experiment: ExperimentRow) -> str:
    """A result's id is the end of its experiment's and then its number, so that none need be stored."""
    return f"{KIND}_{experiment.id[-18:]}"


def _repeats(experiment: ExperimentRow) -> bool:
    return experiment.plan is not None and experiment.plan["trials"] > 1


def _case_and_trial(experiment: ExperimentRow, case_id: str) -> tuple[str, int]:
    if not _repeats(experiment):
        return case_id, 0
    found = re.fullmatch(r"(.*)#(0|[1-9][0-9]{0,8})", case_id, re.DOTALL)
    return (found[1], int(found[2])) if found else (case_id, -1)


def _view(experiment: ExperimentRow, row: Row[Any]) -> Object:
    result: Mapping[str, Any] = results.view(row)
    own = row.fields or _as_if_sent(experiment, result)
    values: Object = {
        name: {"value": result[name]} if name in own["wrapped"] else result[name] for name in VALUES
    }
    artifact: Any = SimpleNamespace(
        id=f"{_id_prefix(experiment)}{row.number:08x}",
        name=row.name or f"{experiment.id.replace('_', '-')}-case-{row.number + 1}",
        workspace_id=experiment.workspace_id,
        archived=experiment.archived,
        created_at=row.created_at,
        updated_at=row.created_at,
        envelope=own["envelope"],
    )
    return envelope.view(
        KIND,
        artifact,
        experiment_id=experiment.id,
        case_id=f"{row.case_id}#{row.trial}" if _repeats(experiment) else row.case_id,
        dataset_record_id=row.record_id,
        error=result["error"],
        trace_id=row.trace_id,
        session_id=row.session_id,
        **values,
        **own["as_sent"],
    )


def _as_if_sent(experiment: ExperimentRow, result: Mapping[str, Any]) -> Object:
    """What an outside client would have sent beside a fleet's result."""
    metadata: Object = {
        "evalfleet": {name: result[name] for name in ("case_id", "trial", "outcome", "attempts")}
    }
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
