"""The protocol's routes for datasets, and the snapshot of one that an experiment carries."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Response
from sqlalchemy import Connection, Row

from evalfleet_core.base.ids import new_id
from evalfleet_core.model.datasets import DEFAULT_INPUT_KEY
from evalfleet_registry.atlan import envelope, pages, records_views
from evalfleet_registry.atlan.envelope import Artifact, ArtifactPatch, NewArtifact, Object
from evalfleet_registry.atlan.pages import Listed, OffsetPage, Search
from evalfleet_registry.http.dependencies import Store, Workspace, WorkspaceHeader
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.datasets import editing, records
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.datasets.rows import DatasetRow
from evalfleet_registry.store.schema.data import datasets as table

MAX_SNAPSHOT_RECORDS = 10_500
MAX_SNAPSHOT_BYTES = 64_000_000

router = APIRouter(prefix="/eval/v1/datasets", tags=["datasets"])

Ordinal = Annotated[int, Path(ge=0, le=2**31 - 1)]


class NewDataset(NewArtifact, total=False):
    input_key: str | None
    extra: Object | None


class DatasetPatch(ArtifactPatch, total=False):
    input_key: str | None
    extra: Object | None


class Dataset(Artifact, total=False):
    input_key: str
    extra: Object | None


@router.post("", status_code=201, response_model=Dataset)
def create_dataset(store: Store, header: WorkspaceHeader, new: NewDataset) -> Response:
    workspace = envelope.workspace_of(new["workspace_id"], header)
    records_views.check_values({"extra": new.get("extra")})
    with store.write() as conn:
        dataset = datasets.create(
            conn,
            workspace,
            new_id("dataset"),
            new["name"],
            _input_key(new.get("input_key")),
            new.get("extra"),
            envelope.described(new),
        )
    return json_response(_view(dataset), 201)


@router.get("", response_model=OffsetPage[Dataset])
def list_datasets(store: Store, workspace: Workspace, window: Listed) -> Response:
    with store.read() as conn:
        return _page(conn, workspace, window, None)


@router.post("/search", response_model=OffsetPage[Dataset])
def search_datasets(store: Store, header: WorkspaceHeader, search: Search) -> Response:
    workspace = envelope.workspace_of(search.get("workspace_id"), header)
    with store.read() as conn:
        return _page(conn, workspace, pages.searched(search), artifacts.mentions(search.get("query") or ""))


@router.get("/{dataset_id}", response_model=Dataset)
def get_dataset(store: Store, workspace: Workspace, dataset_id: str) -> Response:
    with store.read() as conn:
        return json_response(_view(datasets.get(conn, workspace, dataset_id)))


@router.patch("/{dataset_id}", response_model=Dataset)
def patch_dataset(store: Store, workspace: Workspace, dataset_id: str, patch: DatasetPatch) -> Response:
    records_views.check_values({"extra": patch.get("extra")})
    with store.write() as conn:
        dataset = datasets.get(conn, workspace, dataset_id, lock=True)
        dataset = artifacts.change(conn, table, dataset, **envelope.patched(dataset, patch))
        datasets.check_naming(dataset.name)
        input_key = _input_key(patch.get("input_key", dataset.input_key))
        editing.edit_dataset(conn, dataset, input_key, patch.get("extra", dataset.extra))
        return json_response(_view(datasets.get(conn, workspace, dataset_id)))


@router.post("/{dataset_id}/archive", response_model=Dataset)
def archive_dataset(store: Store, workspace: Workspace, dataset_id: str) -> Response:
    with store.write() as conn:
        editing.archive_dataset(conn, datasets.get(conn, workspace, dataset_id, lock=True))
        return json_response(_view(datasets.get(conn, workspace, dataset_id)))


@router.get("/{dataset_id}/versions", response_model=OffsetPage[Dataset])
def list_dataset_versions(store: Store, workspace: Workspace, dataset_id: str, window: Listed) -> Response:
    with store.read() as conn:
        dataset = datasets.get(conn, workspace, dataset_id)
        page = artifacts.Page(datasets.versions(conn, dataset, window.offset, window.limit), dataset.version)
    return pages.answer(page, window, lambda version: _view(dataset, version))


@router.get("/{dataset_id}/versions/{ordinal}", response_model=Dataset)
def get_dataset_version(store: Store, workspace: Workspace, dataset_id: str, ordinal: Ordinal) -> Response:
    with store.read() as conn:
        dataset = datasets.get(conn, workspace, dataset_id)
        if not 1 <= ordinal <= dataset.version:
            raise NotFound(f"{dataset.id} has versions 1 to {dataset.version}, and no version {ordinal}.")
        [version] = datasets.versions(conn, dataset, dataset.version - ordinal, 1)
    return json_response(_view(dataset, version))


def snapshot(conn: Connection, dataset_id: str, revision: int) -> Object:
    """The dataset as it stood. One that is too large to send whole comes without `records`."""
    dataset = datasets.pinned(conn, dataset_id)
    version = datasets.version_at(conn, dataset, revision)
    count, size = records.measure(conn, dataset, revision)
    found = {
        "dataset_id": dataset.id,
        "version_ordinal": version.version,
        "input_key": version.input_key,
        "content_hash_hex": _hash(version),
        "row_count": count,
    }
    if count <= MAX_SNAPSHOT_RECORDS and size <= MAX_SNAPSHOT_BYTES:
        found["records"] = [records_views.pinned(row) for row in records.scan(conn, dataset, revision)]
    return found


def _page(
    conn: Connection, workspace: str, window: artifacts.Window, keep: artifacts.Keep | None
) -> Response:
    query = artifacts.visible(table, workspace)
    page = artifacts.page(conn, query, window, artifacts.sortable(table), table.c.key, keep)
    return pages.answer(page, window, _view)


def _input_key(given: str | None) -> str:
    return DEFAULT_INPUT_KEY if given is None else given


def _view(dataset: DatasetRow, version: Row[Any] | None = None) -> Object:
    shown = version or dataset
    return envelope.view(
        "dataset",
        dataset,
        version=shown.version,
        latest=shown.version == dataset.version,
        input_key=shown.input_key,
        extra=shown.extra,
        content_hash_hex=_hash(shown),
        **(records_views.written_at(version.created_at) if version else {}),
    )


def _hash(version: Row[Any]) -> str:
    return records_views.content_hash([version.input_key, version.extra])
