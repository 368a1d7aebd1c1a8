"""Reading a dataset's records as they stood at a revision, and each record's history."""

import json
from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, and_, func, or_, select

from evalfleet_core.model import datasets as wire
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.datasets.rows import DatasetRow
from evalfleet_registry.store.schema.data import record_versions, records

RecordRow = Row[Any]
"""A record's columns, with those of one of its versions."""

_PAGE_BYTES = 8_000_000
_SCAN_ROWS = 2000

_V = record_versions.c
_OF_ITS_RECORD = records.c.key == _V.record_key
_SIZE = func.coalesce(func.length(_V.body), 0) + func.coalesce(func.length(_V.content), 0)
_ROWS = select(
    records,
    _V.key.label("version_key"),
    _V.created_at.label("version_created_at"),
    *_V["version", "live_from", "live_until", "input_key", "label", "body", "content"],
).join_from(record_versions, records, _OF_ITS_RECORD)


def live_at(dataset: DatasetRow, revision: int) -> ColumnElement[bool]:
    not_replaced = or_(_V.live_until.is_(None), _V.live_until > revision)
    return and_(_V.dataset_key == dataset.key, _V.live_from <= revision, not_replaced)


def page(
    conn: Connection, dataset: DatasetRow, revision: int, after: int, limit: int
) -> tuple[list[RecordRow], int | None]:
    """The records past a cursor, oldest first, and the cursor to go on from."""
    return _page(conn, and_(live_at(dataset, revision), _V.record_key > after), _V.record_key, limit)


def scan(conn: Connection, dataset: DatasetRow, revision: int) -> Iterator[RecordRow]:
    """Every record, oldest first, in flat memory."""
    after: int | None = 0
    while after is not None:
        rows, after = page(conn, dataset, revision, after, _SCAN_ROWS)
        yield from rows


def measure(conn: Connection, dataset: DatasetRow, revision: int) -> tuple[int, int]:
    """How many records there are, and about how many bytes they take."""
    count, size = conn.execute(select(func.count(), func.sum(_SIZE)).where(live_at(dataset, revision))).one()
    return count, size or 0


def rows(*conditions: ColumnElement[bool]) -> Select[Any]:
    return _ROWS.where(*conditions)


def get(conn: Connection, dataset: DatasetRow, record_id: str, *, or_alias: bool = False) -> RecordRow:
    """A record with its latest version, archived or not."""
    for column in (records.c.id, records.c.alias)[: 1 + or_alias]:
        key = conn.scalar(
            select(records.c.key).where(records.c.dataset_key == dataset.key, column == record_id)
        )
        if key is not None:
            return conn.execute(rows(versions_of(dataset, key)).order_by(_V.live_from.desc()).limit(1)).one()
    raise NotFound(f"The dataset {dataset.name!r} has no record {record_id!r}.")


def versions_of(dataset: DatasetRow, record_key: int) -> ColumnElement[bool]:
    return and_(_V.dataset_key == dataset.key, _V.record_key == record_key)


def numbered_versions(dataset: DatasetRow, record: RecordRow) -> Select[Any]:
    """One row for each version number, as the dataset's latest `input_key` for it reads it."""
    last = select(func.max(_V.key)).where(versions_of(dataset, record.key)).group_by(_V.version)
    return rows(_V.key.in_(last.correlate(None)))


def history(
    conn: Connection, dataset: DatasetRow, record: RecordRow, before: int | None, limit: int
) -> tuple[list[RecordRow], int | None]:
    """The record's versions that became live before a revision, newest first, and the revision to go on from."""
    earlier = _V.live_from < (dataset.revision + 1 if before is None else before)
    return _page(conn, and_(versions_of(dataset, record.key), earlier), _V.live_from, limit, descending=True)


def view(record: RecordRow) -> wire.Record:
    return {
        "record_id": record.id,
        "alias": record.alias,
        "version": record.version,
        "live_from": record.live_from,
        "live_until": record.live_until,
        "created_at": record.version_created_at,
        "case": None if record.body is None else json.loads(record.body),
    }


def _page(
    conn: Connection,
    wanted: ColumnElement[bool],
    cursor: ColumnElement[int],
    limit: int,
    *,
    descending: bool = False,
) -> tuple[list[RecordRow], int | None]:
    """Large records make a short page."""
    order = cursor.desc() if descending else cursor
    sizes = conn.execute(select(_V.key, cursor, _SIZE).where(wanted).order_by(order).limit(limit + 1)).all()
    keys: list[int] = []
    room = _PAGE_BYTES
    for key, _, size in sizes[:limit]:
        if room > 0:
            keys.append(key)
            room -= size
    found = conn.execute(rows(_V.key.in_(keys)).order_by(order)).all()
    return list(found), sizes[len(keys) - 1][1] if len(sizes) > len(keys) else None
