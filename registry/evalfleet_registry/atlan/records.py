"""The protocol's routes for a dataset's records."""

import json
from functools import partial

from fastapi import APIRouter, Response
from pydantic import TypeAdapter
from sqlalchemy import Connection

from evalfleet_registry.atlan import bulk, envelope, pages
from evalfleet_registry.atlan.datasets import Ordinal
from evalfleet_registry.atlan.envelope import Object
from evalfleet_registry.atlan.pages import Listed, OffsetPage
from evalfleet_registry.atlan.records_views import (
    NewRecord,
    Record,
    RecordPatch,
    SourceKind,
    check_values,
    view,
)
from evalfleet_registry.http.dependencies import Store, Workspace, WorkspaceHeader
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import Invalid, NotFound
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.datasets import content as records_content
from evalfleet_registry.store.datasets import editing, records
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.datasets.records import RecordRow
from evalfleet_registry.store.schema import data

router = APIRouter(prefix="/eval/v1/datasets/{dataset_id}/records", tags=["records"])

_NEW_RECORD = TypeAdapter(NewRecord)
_VERSION = data.record_versions.c
_VERSION_SORTS = {"version_ordinal": _VERSION.version, "created_at": _VERSION.created_at}


@router.post("", status_code=201, response_model=Record)
def create_record(store: Store, header: WorkspaceHeader, dataset_id: str, new: NewRecord) -> Response:
    with store.write() as conn:
        return json_response(_create(conn, header, dataset_id, new), 201)


@router.post("/bulk", status_code=207, response_model=bulk.Slots)
def create_records(
    store: Store, header: WorkspaceHeader, dataset_id: str, body: bulk.Bulk[NewRecord]
) -> Response:
    with store.write() as conn:
        if header:  # Without it, each item names its workspace, and is refused on its own.
            datasets.get(conn, header, dataset_id)
        return bulk.answer(body["items"], _NEW_RECORD, "record", partial(_create, conn, header, dataset_id))


@router.get("", response_model=OffsetPage[Record])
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
    def keep(row: RecordRow) -> bool:
        return (
            label in (None, row.label)
            and source_kind in (None, row.source_kind)
            and source_ref in (None, row.source_ref)
            and (category is None or category in (records_content.of(row)["categories"] or ()))
            and (not q or _mentions(row, q.casefold()))
        )

    filtered = any(given is not None for given in (q, label, category, source_kind, source_ref))
    with store.read() as conn:
        dataset = datasets.get(conn, workspace, dataset_id)
        query = records.rows(records.live_at(dataset, dataset.revision))
        sorts = artifacts.sortable(data.records)
        page = artifacts.page(conn, query, window, sorts, _VERSION.record_key, keep if filtered else None)
    return pages.answer(page, window, partial(view, dataset.id))


@router.get("/{record_id}", response_model=Record)
def get_record(store: Store, workspace: Workspace, dataset_id: str, record_id: str) -> Response:
    with store.read() as conn:
        record = records.get(conn, datasets.get(conn, workspace, dataset_id), record_id)
    return json_response(view(dataset_id, record))


@router.patch("/{record_id}", response_model=Record)
def patch_record(
    store: Store, workspace: Workspace, dataset_id: str, record_id: str, patch: RecordPatch
) -> Response:
    edits = {field: value for field, value in patch.items() if field in records_content.FIELDS}
    check_values(edits)
    with store.write() as conn:
        dataset = datasets.get(conn, workspace, dataset_id, lock=True)
        record = records.get(conn, dataset, record_id)
        if patch.get("name") not in (None, record.name):
            raise Invalid("A record's name cannot change. Its display_name can.", "immutable_field")
        if edits or "label" in patch:
            content = records_content.of(record) | edits
            editing.edit(conn, dataset, record, content, patch.get("label", record.label))
        if patch.keys() & {"display_name", "description"}:
            artifacts.change(conn, data.records, record, **envelope.patched(record, patch))
        return json_response(view(dataset_id, records.get(conn, dataset, record_id)))


@router.post("/{record_id}/archive", response_model=Record)
def archive_record(store: Store, workspace: Workspace, dataset_id: str, record_id: str) -> Response:
    with store.write() as conn:
        dataset = datasets.get(conn, workspace, dataset_id, lock=True)
        editing.archive(conn, dataset, records.get(conn, dataset, record_id))
        return json_response(view(dataset_id, records.get(conn, dataset, record_id)))


@router.get("/{record_id}/versions", response_model=OffsetPage[Record])
def list_record_versions(
    store: Store, workspace: Workspace, dataset_id: str, record_id: str, window: Listed
) -> Response:
    with store.read() as conn:
        dataset = datasets.get(conn, workspace, dataset_id)
        record = records.get(conn, dataset, record_id)
        query = records.numbered_versions(dataset, record)
        page = artifacts.page(conn, query, window, _VERSION_SORTS, -_VERSION.version)
    return pages.answer(page, window, lambda row: view(dataset_id, row, record.version))


@router.get("/{record_id}/versions/{ordinal}", response_model=Record)
def get_record_version(
    store: Store, workspace: Workspace, dataset_id: str, record_id: str, ordinal: Ordinal
) -> Response:
    with store.read() as conn:
        dataset = datasets.get(conn, workspace, dataset_id)
        record = records.get(conn, dataset, record_id)
        row = conn.execute(
            records.numbered_versions(dataset, record).where(_VERSION.version == ordinal)
        ).first()
    if row is None:
        raise NotFound(f"{record.id} has versions 1 to {record.version}, and no version {ordinal}.")
    return json_response(view(dataset_id, row, record.version))


def _create(conn: Connection, header: str | None, dataset_id: str, new: NewRecord) -> Object:
    dataset = datasets.get(conn, envelope.workspace_of(new["workspace_id"], header), dataset_id, lock=True)
    content = {field: new.get(field) for field in records_content.FIELDS}
    check_values(content)
    source_kind, source_ref = new.get("source_kind") or "manual", new.get("source_ref")
    if source_kind in ("session", "trace") and not source_ref:
        raise Invalid(f"A record from a {source_kind} needs a source_ref.")
    if source_kind == "manual" and source_ref is not None:
        raise Invalid("A manual record has no source_ref. Leave it out, or give another source_kind.")
    record = editing.add(
        conn,
        dataset,
        new["name"],
        envelope.described(new),
        content,
        label=new.get("label"),
        source_kind=source_kind,
        source_ref=source_ref,
    )
    return view(dataset_id, record)


def _mentions(record: RecordRow, folded: str) -> bool:
    content = records_content.of(record)
    return _holds([content["input"], content["expected"], record.label, content["categories"]], folded)


def _holds(value: object, folded: str) -> bool:
    """Searches the values themselves, since their JSON would escape quotes and line breaks."""
    if isinstance(value, dict | list):
        return any(_holds(item, folded) for item in (value.values() if isinstance(value, dict) else value))
    return value is not None and folded in (value if isinstance(value, str) else json.dumps(value)).casefold()
