"""Reading a dataset's records, as they stood at a revision, and converting between a record and its case."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, and_, func, or_, select
from typing_extensions import TypedDict

from evalfleet_core.base.checks import MAX_CASE_BYTES
from evalfleet_core.base.values import to_json
from evalfleet_core.model import datasets as wire
from evalfleet_core.model.cases import case_body, has_cells
from evalfleet_registry.refusals import NotFound, TooLarge
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.artifacts import ArtifactRow, Object, Page, Window
from evalfleet_registry.store.datasets.rows import DatasetRow
from evalfleet_registry.store.db.database import first_page
from evalfleet_registry.store.schema import record_versions, records

KIND = "dataset_record"
SourceKind = Literal["manual", "session", "trace", "external"]

_SCAN_ROWS = 2000

_V = record_versions.c
_SIZE = func.coalesce(func.length(_V.body), 0) + func.coalesce(func.length(_V.content), 0)
_ROWS = select(
    records,
    _V.key.label("version_key"),
    _V.created_at.label("version_created_at"),
    _V.content.label("stored_content"),
    *_V["version", "live_from", "live_until", "input_key", "label", "body"],
).join_from(record_versions, records, records.c.key == _V.record_key)


class Content(TypedDict):
    """A record's case, in the Atlan protocol's form."""

    input: Object
    expected: Object | None
    categories: list[str] | None
    extra: Object | None


@dataclass(slots=True)
class RecordRow(ArtifactRow):
    """A record with one of its versions. `schema` says what each column is."""

    dataset_key: int
    alias: str
    source_kind: SourceKind
    source_ref: str | None
    version_key: int
    version_created_at: float
    stored_content: Content | None
    version: int
    live_from: int
    live_until: int | None
    input_key: str
    label: str | None
    body: str | None

    @property
    def content(self) -> Content:
        """The version's content. A pushed one keeps only its case, from which `to_body`'s inverse gives it."""
        if self.stored_content is not None:
            return self.stored_content
        case = json.loads(self.body or "")
        expected = case["expected"]
        bare = expected is None or (isinstance(expected, dict) and not is_wrapped(expected))
        return {
            "input": {self.input_key: case["input"]},
            "expected": expected if bare else {"value": expected},
            "categories": case["tags"],
            "extra": case["metadata"],
        }


class Filter(NamedTuple):
    """A choice among a dataset's records. Everything that is given must match."""

    text: str | None
    label: str | None
    category: str | None
    source_kind: SourceKind | None
    source_ref: str | None

    def matches(self, record: RecordRow) -> bool:
        content = record.content
        searched = [content["input"], content["expected"], record.label, content["categories"]]
        return (
            self.label in (None, record.label)
            and self.source_kind in (None, record.source_kind)
            and self.source_ref in (None, record.source_ref)
            and self.category in (None, *(content["categories"] or ()))
            and (not self.text or _holds(searched, self.text.casefold()))
        )


def get(conn: Connection, dataset: DatasetRow, record_id: str, *, or_alias: bool = False) -> RecordRow:
    """Return a record with its latest version, archived or not."""
    keys = select(records.c.key).where(records.c.dataset_key == dataset.key)
    for column in (records.c.id, records.c.alias) if or_alias else (records.c.id,):
        if (key := conn.scalar(keys.where(column == record_id))) is not None:
            latest = _ROWS.where(_versions_of(dataset.key, key)).order_by(_V.live_from.desc()).limit(1)
            return RecordRow.of(conn.execute(latest).one())
    raise NotFound(f"The dataset {dataset.name!r} has no record {record_id!r}.")


def page(
    conn: Connection, dataset: DatasetRow, revision: int, after: int, limit: int
) -> tuple[list[RecordRow], int | None]:
    """Return the records past a cursor, oldest first, and the cursor to go on from."""
    rows, more = _page(conn, _live_at(dataset, revision) & (_V.record_key > after), _V.record_key, limit)
    return rows, rows[-1].key if more else None


def offset_page(conn: Connection, dataset: DatasetRow, wanted: Filter, window: Window) -> Page[RecordRow]:
    """Return the records that are live now and match, oldest first unless the window sorts."""
    query = _ROWS.where(_live_at(dataset, dataset.revision))
    keep = None if set(wanted) == {None} else lambda row: wanted.matches(RecordRow.of(row))
    found = artifacts.page(conn, query, window, artifacts.sortable(records), _V.record_key, keep)
    return found.map(RecordRow.of)


def scan(conn: Connection, dataset: DatasetRow, revision: int) -> Iterator[RecordRow]:
    """Yield every record, oldest first, in flat memory."""
    after: int | None = 0
    while after is not None:
        rows, after = page(conn, dataset, revision, after, _SCAN_ROWS)
        yield from rows


def measure(conn: Connection, dataset: DatasetRow, revision: int) -> tuple[int, int]:
    """Return how many records there are, and about how many bytes they take."""
    count, size = conn.execute(select(func.count(), func.sum(_SIZE)).where(_live_at(dataset, revision))).one()
    return count, size or 0


def history(
    conn: Connection, dataset: DatasetRow, record: RecordRow, before: int | None, limit: int
) -> tuple[list[RecordRow], int | None]:
    """Return the versions that became live before a revision, newest first, and the revision to go on from."""
    earlier = _V.live_from < (dataset.revision + 1 if before is None else before)
    rows, more = _page(conn, _versions_of(dataset.key, record.key) & earlier, _V.live_from.desc(), limit)
    return rows, rows[-1].live_from if more else None


def versions(conn: Connection, record: RecordRow, window: Window) -> Page[RecordRow]:
    """Return one row for each of a record's version numbers, newest first unless the window sorts."""
    sorts = {"version_ordinal": _V.version, "created_at": _V.created_at}
    return artifacts.page(conn, _numbered(record), window, sorts, -_V.version).map(RecordRow.of)


def version(conn: Connection, record: RecordRow, number: int) -> RecordRow:
    if row := conn.execute(_numbered(record).where(_V.version == number)).first():
        return RecordRow.of(row)
    raise NotFound(f"{record.id} has versions 1 to {record.version}, and no version {number}.")


def view(record: RecordRow) -> wire.Record:
    return {
        "record_id": record.id,
        "alias": record.alias,
        "version": record.version,
        "live_from": record.live_from,
        "live_until": record.live_until,
        "created_at": record.version_created_at,
        "case": None if record.body is None else case_body(record.body),
        "cells": has_cells(record.body or ""),
    }


def to_body(content: Content, input_key: str) -> str | None:
    """Return the `CaseBody` as JSON text, or None if the input lacks the key."""
    if input_key not in content["input"]:
        return None
    values = {"input": content["input"][input_key], "expected": unwrapped(content["expected"])}
    return to_json(values | {"metadata": content["extra"] or {}, "tags": content["categories"] or []})


def is_wrapped(value: object) -> bool:
    """Tell whether this is `{"value": x}`, the Atlan protocol's form for a value that is no object."""
    return isinstance(value, dict) and value.keys() == {"value"}


def unwrapped(value: Any) -> Any:
    return value["value"] if is_wrapped(value) else value


def check_size(text: str) -> None:
    if len(text) > MAX_CASE_BYTES:
        raise TooLarge(
            f"A record takes at most {MAX_CASE_BYTES // 10**6} MB as JSON. Refer to a file instead."
        )


def pushed_name(dataset_id: str, alias: str) -> str:
    """Return a pushed record's name in the Atlan protocol, by which an outside harness's push finds ours."""
    slug = re.sub(r"[^a-z0-9]+", "-", unicodedata.normalize("NFKD", alias).casefold()).strip("-")[:80]
    digest = hashlib.sha256(f"{dataset_id}\0{alias}".encode()).hexdigest()
    return f"{slug or 'record'}-{digest[:12]}"


def _live_at(dataset: DatasetRow, revision: int) -> ColumnElement[bool]:
    not_replaced = or_(_V.live_until.is_(None), _V.live_until > revision)
    return and_(_V.dataset_key == dataset.key, _V.live_from <= revision, not_replaced)


def _versions_of(dataset_key: int, record_key: int) -> ColumnElement[bool]:
    return and_(_V.dataset_key == dataset_key, _V.record_key == record_key)


def _numbered(record: RecordRow) -> Select[Any]:
    """Select one row for each version number, as the dataset's latest `input_key` for it reads it."""
    last = select(func.max(_V.key)).where(_versions_of(record.dataset_key, record.key)).group_by(_V.version)
    return _ROWS.where(_V.key.in_(last.correlate(None)))


def _page(
    conn: Connection, wanted: ColumnElement[bool], order: ColumnElement[int], limit: int
) -> tuple[list[RecordRow], bool]:
    """Return a page, which large records make short, and whether more follow."""
    keys, last = first_page(conn, select(_V.key, _SIZE).where(wanted).order_by(order), limit)
    rows = conn.execute(_ROWS.where(_V.key.in_(keys)).order_by(order))
    return list(map(RecordRow.of, rows)), last is not None


def _holds(value: object, folded: str) -> bool:
    """Search the values themselves, since their JSON would escape quotes and line breaks."""
    if isinstance(value, dict | list):
        return any(_holds(item, folded) for item in (value.values() if isinstance(value, dict) else value))
    return value is not None and folded in (value if isinstance(value, str) else json.dumps(value)).casefold()
