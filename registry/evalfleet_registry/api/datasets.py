"""The routes that push, read and run datasets. Their pages follow a cursor, so they have no row limit."""

from fastapi import APIRouter, Response

from evalfleet_core.model.datasets import NewPush, PushEnd
from evalfleet_core.model.experiments import CaseBatch, NewExperiment
from evalfleet_core.model.scalars import Count
from evalfleet_registry.api.reading import Cursor, PageSize
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.datasets import pushing, records
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.scheduling import pinning

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])


@router.get("/dataset")
def find_dataset(store: Store, workspace: Workspace, ref: str) -> Response:
    with store.read() as conn:
        return json_response(datasets.view(datasets.find(conn, workspace, ref)))


@router.get("/datasets")
def page_datasets(
    store: Store, workspace: Workspace, cursor: Cursor = None, limit: PageSize = 100
) -> Response:
    with store.read() as conn:
        rows = datasets.page(conn, workspace, cursor, limit)
    last = rows[-1].key if len(rows) == limit else None
    return json_response({"items": [datasets.view(row) for row in rows], "next_cursor": last})


@router.get("/datasets/{dataset_id}/records")
def page_records(
    store: Store,
    workspace: Workspace,
    dataset_id: str,
    revision: Count,
    cursor: Cursor = None,
    limit: PageSize = 500,
) -> Response:
    with store.read() as conn:
        dataset = datasets.get(conn, workspace, dataset_id)
        datasets.version_at(conn, dataset, revision)
        rows, last = records.page(conn, dataset, revision, cursor or 0, limit)
    return json_response({"items": [records.view(row) for row in rows], "next_cursor": last})


@router.get("/datasets/{dataset_id}/history")
def page_record_history(
    store: Store,
    workspace: Workspace,
    dataset_id: str,
    record: str,
    cursor: Cursor = None,
    limit: PageSize = 100,
) -> Response:
    with store.read() as conn:
        dataset = datasets.get(conn, workspace, dataset_id)
        found = records.get(conn, dataset, record, or_alias=True)
        rows, last = records.history(conn, dataset, found, cursor, limit)
    return json_response({"items": [records.view(row) for row in rows], "next_cursor": last})


@router.get("/datasets/{dataset_id}/experiments")
def page_dataset_uses(
    store: Store, workspace: Workspace, dataset_id: str, cursor: Cursor = None, limit: PageSize = 100
) -> Response:
    with store.read() as conn:
        rows = datasets.uses(conn, datasets.get(conn, workspace, dataset_id), cursor, limit)
    last = rows[-1].key if len(rows) == limit else None
    return json_response({"items": [datasets.use_view(row) for row in rows], "next_cursor": last})


@router.post("/datasets/{dataset_id}/experiments")
def start_on_dataset(
    store: Store, workspace: Workspace, dataset_id: str, revision: Count, new: NewExperiment
) -> Response:
    return json_response(pinning.start(store, workspace, dataset_id, revision, new))


@router.post("/pushes")
def begin_push(store: Store, workspace: Workspace, new: NewPush) -> Response:
    with store.write() as conn:
        pushing.begin(conn, workspace, new)
    return json_response({})


@router.post("/pushes/{push_id}/cases")
def stage_cases(store: Store, workspace: Workspace, push_id: str, batch: CaseBatch) -> Response:
    batch = pushing.checked(batch)
    with store.write() as conn:
        pushing.stage(conn, workspace, push_id, batch)
    return json_response({})


@router.post("/pushes/{push_id}/end")
def end_push(store: Store, workspace: Workspace, push_id: str, ending: PushEnd) -> Response:
    with store.write() as conn:
        return json_response(pushing.end(conn, workspace, push_id, ending))
