"""The routes for datasets and their records, and the snapshot of a dataset that an experiment carries."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path, Response
from pydantic import TypeAdapter

from evalfleet_registry.atlan import protocol
from evalfleet_registry.atlan.protocol import Artifact, Bulk, Listed, OffsetPage, Search, Slots
from evalfleet_registry.http.dependencies import Store, Workspace, WorkspaceHeader
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.artifacts import Object, Page, Window
from evalfleet_registry.store.datasets import editing, records
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.datasets.editing import DatasetPatch, NewDataset, NewRecord, RecordPatch
from evalfleet_registry.store.datasets.records import RecordRow, SourceKind
from evalfleet_registry.store.datasets.rows import DatasetRow
from evalfleet_registry.store.db.database import Connection

MAX_SNAPSHOT_RECORDS = 10_500
MAX_SNAPSHOT_BYTES = 64_000_000

router = APIRouter(prefix="/eval/v1/datasets", tags=["datasets"])
records_router = APIRouter(prefix="/eval/v1/datasets/{dataset_id}/records", tags=["records"])

_Ordinal = Annotated[int, Path(ge=0, le=2**31 - 1)]
_NEW_RECORD = TypeAdapter(NewRecord)


class Dataset(Artifact, total=False):
    """One version of a dataset, without its records."""

    input_key: str
    extra: Object | None


class Record(NewRecord, Artifact):
    """One version of a dataset's record."""

    dataset_id: str
    display_input: Any


@router.post("", status_code=201, response_model=Dataset)
def create_dataset(store: Store, header: WorkspaceHeader, new: NewDataset) -> Response:
    workspace = protocol.workspace_of(new["workspace_id"], header)
    with store.write() as conn:
        return json_response(_dataset_view(editing.create_dataset(conn, workspace, new)), 201)


@router.get("", response_model=OffsetPage[Dataset])
def list_datasets(store: Store, workspace: Workspace, window: Listed) -> Response:
    with store.read() as conn:
        return protocol.answer_page(datasets.offset_page(conn, workspace, window), window, _dataset_view)


@router.post("/search", response_model=OffsetPage[Dataset])
def search_datasets(store: Store, header: WorkspaceHeader, search: Search) -> Response:
    workspace, window = protocol.workspace_of(search.get("workspace_id"), header), protocol.window_of(search)
    with store.read() as conn:
        page = datasets.offset_page(conn, workspace, window, search.get("query") or "")
    return protocol.answer_page(page, window, _dataset_view)


@router.get("/{dataset_id}", response_model=Dataset)
def get_dataset(store: Store, workspace: Workspace, dataset_id: str) -> Response:
    with store.read() as conn:
        return json_response(_dataset_view(datasets.get(conn, workspace, dataset_id)))


@router.patch("/{dataset_id}", response_model=Dataset)
def patch_dataset(store: Store, workspace: Workspace, dataset_id: str, patch: DatasetPatch) -> Response:
    with store.write() as conn:
        editing.edit_dataset(conn, datasets.get(conn, workspace, dataset_id, lock=True), patch)
        return json_response(_dataset_view(datasets.get(conn, workspace, dataset_id)))


@router.post("/{dataset_id}/archive", response_model=Dataset)
def archive_dataset(store: Store, workspace: Workspace, dataset_id: str) -> Response:
    with store.write() as conn:
        editing.archive_dataset(conn, datasets.get(conn, workspace, dataset_id, lock=True))
        return json_response(_dataset_view(datasets.get(conn, workspace, dataset_id)))


@router.get("/{dataset_id}/versions", response_model=OffsetPage[Dataset])
def list_dataset_versions(store: Store, workspace: Workspace, dataset_id: str, window: Listed) -> Response:
    with store.read() as conn:
        dataset = datasets.get(conn, workspace, dataset_id)
        page = Page(datasets.versions(conn, dataset, window), dataset.version)
    return protocol.answer_page(page, window, partial(_dataset_view, dataset))


@router.get("/{dataset_id}/versions/{ordinal}", response_model=Dataset)
def get_dataset_version(store: Store, workspace: Workspace, dataset_id: str, ordinal: _Ordinal) -> Response:
    with store.read() as conn:
        dataset = datasets.get(conn, workspace, dataset_id)
        if not 1 <= ordinal <= dataset.version:
            raise NotFound(f"{dataset.id} has versions 1 to {dataset.version}, and no version {ordinal}.")
        [version] = datasets.versions(conn, dataset, Window(limit=1, offset=dataset.version - ordinal))
    return json_response(_dataset_view(dataset, version))


@records_router.post("", status_code=201, response_model=Record)
def create_record(store: Store, header: WorkspaceHeader, dataset_id: str, new: NewRecord) -> Response:
    with store.write() as conn:
        return json_response(_add_record(conn, header, dataset_id, new), 201)


@records_router.post("/bulk", status_code=207, response_model=Slots)
def create_records(store: Store, header: WorkspaceHeader, dataset_id: str, body: Bulk[NewRecord]) -> Response:
    with store.write() as conn:
        if header:  # Without it, each item names its workspace, and is refused on its own.
            datasets.get(conn, header, dataset_id)
        add = partial(_add_record, conn, header, dataset_id)
        return protocol.answer_bulk(body, _NEW_RECORD, "record", add)


@records_router.get("", response_model=OffsetPage[Record])
def list_records(
    store: Store,
    workspace: Workspace,
    dataset_id: str,
    window: Listed,
    q: str | None = None,
    label: str | None = None,
    category: str | None = None,
    source_kind: SourceKind | None = None,
    source_ref: str | None = None,
) -> Response:
    wanted = records.Filter(q, label, category, source_kind, source_ref)
    with store.read() as conn:
        page = records.offset_page(conn, datasets.get(conn, workspace, dataset_id), wanted, window)
    return protocol.answer_page(page, window, partial(_record_view, dataset_id))


@records_router.get("/{record_id}", response_model=Record)
def get_record(store: Store, workspace: Workspace, dataset_id: str, record_id: str) -> Response:
    with store.read() as conn:
        record = records.get(conn, datasets.get(conn, workspace, dataset_id), record_id)
    return json_response(_record_view(dataset_id, record))


@records_router.patch("/{record_id}", response_model=Record)
def patch_record(
    store: Store, workspace: Workspace, dataset_id: str, record_id: str, patch: RecordPatch
) -> Response:
    with store.write() as conn:
        dataset = datasets.get(conn, workspace, dataset_id, lock=True)
        editing.edit(conn, dataset, records.get(conn, dataset, record_id), patch)
        return json_response(_record_view(dataset_id, records.get(conn, dataset, record_id)))


@records_router.post("/{record_id}/archive", response_model=Record)
def archive_record(store: Store, workspace: Workspace, dataset_id: str, record_id: str) -> Response:
    with store.write() as conn:
        dataset = datasets.get(conn, workspace, dataset_id, lock=True)
        editing.archive(conn, dataset, records.get(conn, dataset, record_id))
        return json_response(_record_view(dataset_id, records.get(conn, dataset, record_id)))


@records_router.get("/{record_id}/versions", response_model=OffsetPage[Record])
def list_record_versions(
    store: Store, workspace: Workspace, dataset_id: str, record_id: str, window: Listed
) -> Response:
    with store.read() as conn:
        record = records.get(conn, datasets.get(conn, workspace, dataset_id), record_id)
        page = records.versions(conn, record, window)
    return protocol.answer_page(page, window, partial(_record_version_view, dataset_id, record))


@records_router.get("/{record_id}/versions/{ordinal}", response_model=Record)
def get_record_version(
    store: Store, workspace: Workspace, dataset_id: str, record_id: str, ordinal: _Ordinal
) -> Response:
    with store.read() as conn:
        record = records.get(conn, datasets.get(conn, workspace, dataset_id), record_id)
        return json_response(_record_version_view(dataset_id, record, records.version(conn, record, ordinal)))


def snapshot(conn: Connection, workspace: str, dataset_id: str, revision: int) -> Object:
    """Return the dataset as it stood at a revision. One that is too large to send whole comes without `records`."""
    dataset = datasets.get(conn, workspace, dataset_id)
    version = datasets.version_at(conn, dataset, revision)
    count, size = records.measure(conn, dataset, revision)
    found = {
        "dataset_id": dataset.id,
        "version_ordinal": version.version,
        "input_key": version.input_key,
        "content_hash_hex": _dataset_hash(version),
        "row_count": count,
    }
    if count <= MAX_SNAPSHOT_RECORDS and size <= MAX_SNAPSHOT_BYTES:
        found["records"] = [_snapshot_record(row) for row in records.scan(conn, dataset, revision)]
    return found


def _dataset_view(dataset: DatasetRow, version: DatasetRow | None = None) -> Object:
    shown = version or dataset
    return protocol.view(
        datasets.KIND,
        shown,
        version=shown.version,
        is_latest=shown.version == dataset.version,
        input_key=shown.input_key,
        extra=shown.extra,
        content_hash_hex=_dataset_hash(shown),
    )


def _dataset_hash(version: DatasetRow) -> str:
    return _hash([version.input_key, version.extra])


def _snapshot_record(record: RecordRow) -> Object:
    """Return a record as an experiment's snapshot of its dataset lists it."""
    content: Object = {**record.content, "label": record.label}
    return {
        "id": record.id,
        "version_ordinal": record.version,
        **content,
        "display_input": content["input"].get(record.input_key),
        "source_kind": record.source_kind,
        "source_ref": record.source_ref,
        "content_hash_hex": _hash(content),
    }


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _add_record(conn: Connection, header: str | None, dataset_id: str, new: NewRecord) -> Object:
    dataset = datasets.get(conn, protocol.workspace_of(new["workspace_id"], header), dataset_id, lock=True)
    return _record_view(dataset_id, editing.add(conn, dataset, new))


def _record_view(dataset_id: str, record: RecordRow) -> Object:
    fields = _snapshot_record(record)
    found = protocol.view(records.KIND, record, version=record.version, dataset_id=dataset_id, **fields)
    if record.alias != record.id and "display_name" not in (record.envelope or {}):
        found["display_name"] = record.alias
    return found


def _record_version_view(dataset_id: str, latest: RecordRow, version: RecordRow) -> Object:
    as_written = replace(version, updated_at=version.version_created_at)
    return _record_view(dataset_id, as_written) | {"is_latest": version.version == latest.version}
