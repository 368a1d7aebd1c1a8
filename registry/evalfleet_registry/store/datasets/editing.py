"""Changing a dataset, or its records one at a time. The caller holds the dataset's lock, and gives its latest row."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, NotRequired, cast

from sqlalchemy import ColumnElement, Connection, insert, update
from typing_extensions import TypedDict

from evalfleet_core.base.checks import json_fault, name_fault
from evalfleet_core.base.ids import new_id
from evalfleet_core.base.values import to_json
from evalfleet_core.model.cases import has_cells, marked
from evalfleet_registry.refusals import Conflict, Invalid
from evalfleet_registry.store import artifacts, schema
from evalfleet_registry.store.artifacts import ArtifactPatch, NewArtifact, Object
from evalfleet_registry.store.datasets import records
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.datasets.records import Content, RecordRow, SourceKind
from evalfleet_registry.store.datasets.rows import DatasetRow

_V = schema.record_versions.c
_ROWS_PER_INSERT = 100


class NewDataset(NewArtifact, total=False):
    input_key: str | None
    extra: Object | None


class DatasetPatch(ArtifactPatch, total=False):
    input_key: str | None
    extra: Object | None


class _Versioned(TypedDict, total=False):
    """The part of a record, beside its input, of which each change makes a version."""

    expected: Object | None
    categories: list[str] | None
    label: str | None
    extra: Object | None


class NewRecord(NewArtifact, _Versioned):
    input: Object
    source_kind: NotRequired[SourceKind | None]
    source_ref: NotRequired[str | None]


class RecordPatch(ArtifactPatch, _Versioned, total=False):
    input: Object


def create_dataset(conn: Connection, workspace_id: str, new: NewDataset) -> DatasetRow:
    _check_values({"extra": new.get("extra")})
    columns = {"extra": new.get("extra"), "envelope": artifacts.envelope_of(new)}
    return datasets.create(conn, workspace_id, new["name"], new.get("input_key"), **columns)


def add(conn: Connection, dataset: DatasetRow, new: NewRecord) -> RecordRow:
    content = cast(Content, {field: new.get(field) for field in Content.__annotations__})
    _check_values(content)
    source_kind, source_ref = new.get("source_kind") or "manual", new.get("source_ref")
    if source_kind in ("session", "trace") and not source_ref:
        raise Invalid(f"A record from a {source_kind} needs a source_ref.")
    if source_kind == "manual" and source_ref is not None:
        raise Invalid("A manual record has no source_ref. Leave it out, or give another source_kind.")
    datasets.require_active(dataset)
    records.check_size(to_json([content, new.get("label")]))
    record_id, title = new_id(records.KIND), new.get("display_name") or ""
    pushed = not name_fault(title) and new["name"] == records.pushed_name(dataset.id, title)
    columns = {
        "id": record_id,
        "envelope": artifacts.envelope_of(new),
        "dataset_key": dataset.key,
        "alias": title if pushed else record_id,
        "source_kind": source_kind,
        "source_ref": source_ref,
    }
    record = artifacts.create(
        conn, schema.records, records.KIND, dataset.workspace_id, new["name"], **columns
    )
    dataset = datasets.revise(conn, dataset, grown_by=1)
    version = _version(dataset, record.key, 1, content, new.get("label"), record.created_at)
    conn.execute(insert(schema.record_versions), version)
    return records.get(conn, dataset, record_id)


def edit(conn: Connection, dataset: DatasetRow, record: RecordRow, patch: RecordPatch) -> None:
    """Apply a patch. It makes a new version only if it changes the record's content or label."""
    edits = {field: value for field, value in patch.items() if field in Content.__annotations__}
    _check_values(edits)
    content, label = cast(Content, {**record.content, **edits}), patch.get("label", record.label)
    if patch.get("name") not in (None, record.name):
        raise Invalid("A record's name cannot change. Its display_name can.", "immutable_field")
    if edits or "label" in patch:
        if record.archived:
            raise Conflict(f"The record {record.id} is archived, so its content cannot change.")
        records.check_size(text := to_json([content, label]))
        # Compared as JSON, since to Python 1 is True.
        if text != to_json([record.content, record.label]):
            dataset = datasets.revise(conn, dataset)
            retire(conn, dataset.revision, _V.key == record.version_key)
            version = _version(
                dataset, record.key, record.version + 1, content, label, dataset.updated_at, record
            )
            conn.execute(insert(schema.record_versions), version)
            change(conn, schema.records.c.key == record.key, updated_at=dataset.updated_at)
    if patch.keys() & {"display_name", "description"}:
        artifacts.change(conn, schema.records, record.id, envelope=artifacts.patched(record.envelope, patch))


def archive(conn: Connection, dataset: DatasetRow, record: RecordRow) -> None:
    if not record.archived:
        dataset = datasets.revise(conn, dataset, grown_by=-1)
        retire(conn, dataset.revision, _V.key == record.version_key)
        change(conn, schema.records.c.key == record.key, archived=True, updated_at=dataset.updated_at)


def archive_dataset(conn: Connection, dataset: DatasetRow) -> None:
    if not dataset.archived:
        dataset = datasets.revise(conn, dataset, archived=True, record_count=0)
        retire(conn, dataset.revision, _V.dataset_key == dataset.key)
        active = (schema.records.c.dataset_key == dataset.key) & ~schema.records.c.archived
        change(conn, active, archived=True, updated_at=dataset.updated_at)


def edit_dataset(conn: Connection, old: DatasetRow, patch: DatasetPatch) -> None:
    """Apply a patch. It makes a new version of the dataset only if it changes `input_key` or `extra`."""
    _check_values({"extra": patch.get("extra")})
    name, envelope = patch.get("name") or old.name, artifacts.patched(old.envelope, patch)
    artifacts.change(conn, schema.datasets, old.id, name=name, envelope=envelope)
    datasets.check_naming(name, patch.get("input_key"))
    input_key = datasets.input_key_of(patch.get("input_key", old.input_key))
    extra = patch.get("extra", old.extra)
    if to_json([input_key, extra]) == to_json([old.input_key, old.extra]):
        return
    datasets.require_active(old)
    dataset = datasets.revise(conn, old, input_key=input_key, extra=extra, version=old.version + 1)
    datasets.keep_version(conn, dataset)
    if input_key == old.input_key:
        return
    retire(conn, dataset.revision, _V.dataset_key == dataset.key)
    versions = (
        _version(dataset, row.key, row.version, row.content, row.label, row.version_created_at, row)
        for row in records.scan(conn, old, old.revision)
    )
    while batch := list(islice(versions, _ROWS_PER_INSERT)):
        conn.execute(insert(schema.record_versions), batch)


def retire(conn: Connection, revision: int, which: ColumnElement[bool]) -> int:
    """Retire at this revision the chosen versions that are live, and count them."""
    ending = update(schema.record_versions).where(which, _V.live_until.is_(None)).values(live_until=revision)
    return conn.execute(ending).rowcount


def change(conn: Connection, which: ColumnElement[bool], **values: Any) -> None:
    conn.execute(update(schema.records).where(which).values(**values))


def _check_values(values: Mapping[str, object]) -> None:
    for field, value in values.items():
        if fault := json_fault(value):
            raise Invalid(f"{field}{fault}")


def _version(
    dataset: DatasetRow,
    record_key: int,
    version: int,
    content: Content,
    label: str | None,
    moment: float,
    last: RecordRow | None = None,
) -> dict[str, Any]:
    body = records.to_body(content, dataset.input_key)
    if body and last and has_cells(last.body or "") and content["expected"] == last.content["expected"]:
        body = marked(body)
    return {
        "dataset_key": dataset.key,
        "record_key": record_key,
        "version": version,
        "live_from": dataset.revision,
        "created_at": moment,
        "input_key": dataset.input_key,
        "label": label,
        "body": body,
        "content": content,
    }
