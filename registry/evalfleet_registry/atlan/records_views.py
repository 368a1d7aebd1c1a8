"""A record as the protocol takes and gives it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal

from typing_extensions import TypedDict

from evalfleet_core.base.checks import json_fault
from evalfleet_registry.atlan import envelope
from evalfleet_registry.atlan.envelope import Artifact, ArtifactPatch, NewArtifact, Object
from evalfleet_registry.refusals import Invalid
from evalfleet_registry.store.datasets import content as records_content
from evalfleet_registry.store.datasets.records import RecordRow

SourceKind = Literal["manual", "session", "trace", "external"]


class _Content(TypedDict, total=False):
    expected: Object | None
    categories: list[str] | None
    label: str | None
    extra: Object | None


class _RecordProvenance(TypedDict, total=False):
    source_kind: SourceKind | None
    source_ref: str | None


class NewRecord(NewArtifact, _Content, _RecordProvenance):
    input: Object


class RecordPatch(ArtifactPatch, _Content, total=False):
    input: Object


class Record(Artifact, _Content, _RecordProvenance):
    dataset_id: str
    input: Object
    display_input: Any


def check_values(values: Mapping[str, Any]) -> None:
    for field, value in values.items():
        if fault := json_fault(value):
            raise Invalid(f"{field}{fault}")


def pinned(record: RecordRow) -> Object:
    """As a snapshot lists it."""
    content = records_content.of(record) | {"label": record.label}
    return {
        "id": record.id,
        "version_ordinal": record.version,
        **content,
        "display_input": content["input"].get(record.input_key),
        "source_kind": record.source_kind,
        "source_ref": record.source_ref,
        "content_hash_hex": content_hash(content),
    }


def view(dataset_id: str, record: RecordRow, latest_version: int | None = None) -> Object:
    """With `latest_version`, it is one entry in the record's history."""
    found = envelope.view(
        "dataset_record",
        record,
        version=record.version,
        latest=latest_version in (None, record.version),
        dataset_id=dataset_id,
        **pinned(record),
        **({} if latest_version is None else written_at(record.version_created_at)),
    )
    if record.alias != record.id and "display_name" not in (record.envelope or {}):
        found["display_name"] = record.alias
    return found


def written_at(moment: float) -> Object:
    return dict.fromkeys(("updated_at", "commit_ts"), envelope.timestamp(moment))


def content_hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
