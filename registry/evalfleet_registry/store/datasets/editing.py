"""Changing records one at a time, and the changes to a dataset that reach all of its records.

The caller holds the dataset's lock, and gives its row as it now stands.
"""

from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, Connection, insert, update

from evalfleet_core.base.checks import name_fault
from evalfleet_core.base.ids import new_id
from evalfleet_core.base.values import to_json
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.datasets import content as records_content
from evalfleet_registry.store.datasets import records
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.datasets.content import Content
from evalfleet_registry.store.datasets.records import RecordRow
from evalfleet_registry.store.datasets.rows import DatasetRow
from evalfleet_registry.store.schema import data

_V = data.record_versions.c
_ROWS_PER_INSERT = 100


def add(
    conn: Connection,
    dataset: DatasetRow,
    name: str,
    envelope: dict[str, Any],
    content: Content,
    *,
    label: str | None,
    source_kind: str,
    source_ref: str | None,
) -> RecordRow:
    datasets.require_active(dataset)
    records_content.check_size(to_json([content, label]))
    record_id = new_id("dataset_record")
    title = envelope.get("display_name") or ""
    pushed = not name_fault(title) and name == records_content.pushed_name(dataset.id, title)
    record = artifacts.create(
        conn,
        data.records,
        "dataset_record",
        dataset.workspace_id,
        name,
        envelope,
        id=record_id,
        dataset_key=dataset.key,
        alias=title if pushed else record_id,
        source_kind=source_kind,
        source_ref=source_ref,
    )
    dataset = datasets.revise(conn, dataset, grown_by=1)
    conn.execute(
        insert(data.record_versions), _version(dataset, record.key, 1, content, label, record.created_at)
    )
    return records.get(conn, dataset, record_id)


def edit(
    conn: Connection, dataset: DatasetRow, record: RecordRow, content: Content, label: str | None
) -> None:
    """Make a new version, unless it would be the same as the last."""
    if record.archived:
        raise Conflict(f"The record {record.id} is archived, so its content cannot change.")
    records_content.check_size(text := to_json([content, label]))
    # Compared as JSON, since to Python 1 is True.
    if text == to_json([records_content.of(record), record.label]):
        return
    dataset = datasets.revise(conn, dataset)
    retire(conn, dataset.revision, _V.key == record.version_key)
    version = _version(dataset, record.key, record.version + 1, content, label, dataset.updated_at)
    conn.execute(insert(data.record_versions), version)
    change(conn, data.records.c.key == record.key, updated_at=dataset.updated_at)


def archive(conn: Connection, dataset: DatasetRow, record: RecordRow) -> None:
    if not record.archived:
        dataset = datasets.revise(conn, dataset, grown_by=-1)
        retire(conn, dataset.revision, _V.key == record.version_key)
        change(conn, data.records.c.key == record.key, archived=True, updated_at=dataset.updated_at)


def archive_dataset(conn: Connection, dataset: DatasetRow) -> None:
    if not dataset.archived:
        dataset = datasets.revise(conn, dataset, archived=True, record_count=0)
        retire(conn, dataset.revision, _V.dataset_key == dataset.key)
        active = (data.records.c.dataset_key == dataset.key) & ~data.records.c.archived
        change(conn, active, archived=True, updated_at=dataset.updated_at)


def edit_dataset(conn: Connection, old: DatasetRow, input_key: str, extra: dict[str, Any] | None) -> None:
    """Make a new version of the dataset itself, unless it would be the same as the last."""
    datasets.check_naming(old.name, input_key)
    input_key = input_key.strip()
    if to_json([input_key, extra]) == to_json([old.input_key, old.extra]):
        return
    datasets.require_active(old)
    dataset = datasets.revise(conn, old, input_key=input_key, extra=extra, version=old.version + 1)
    datasets.keep_version(conn, dataset)
    if input_key == old.input_key:
        return
    retire(conn, dataset.revision, _V.dataset_key == dataset.key)
    versions = (
        _version(dataset, row.key, row.version, records_content.of(row), row.label, row.version_created_at)
        for row in records.scan(conn, old, old.revision)
    )
    while batch := list(islice(versions, _ROWS_PER_INSERT)):
        conn.execute(insert(data.record_versions), batch)


def retire(conn: Connection, revision: int, which: ColumnElement[bool]) -> int:
    """End the life of those of the versions that are live, and count them."""
    ending = update(data.record_versions).where(which, _V.live_until.is_(None)).values(live_until=revision)
    return conn.execute(ending).rowcount


def change(conn: Connection, which: ColumnElement[bool], **values: Any) -> None:
    conn.execute(update(data.records).where(which).values(**values))


def _version(
    dataset: DatasetRow, record_key: int, version: int, content: Content, label: str | None, moment: float
) -> dict[str, Any]:
    return {
        "dataset_key": dataset.key,
        "record_key": record_key,
        "version": version,
        "live_from": dataset.revision,
        "created_at": moment,
        "input_key": dataset.input_key,
        "label": label,
        "body": records_content.to_body(content, dataset.input_key),
        "content": content,
    }
