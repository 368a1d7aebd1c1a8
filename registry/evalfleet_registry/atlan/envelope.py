"""The envelope that datasets, records, experiments, results, scorers and sessions share.

Bodies are plain dicts, so a key that a PATCH omits differs from one that it sets to null.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Protocol, Required

from pydantic import StringConstraints
from typing_extensions import TypedDict

from evalfleet_core.base.settings import DEFAULT_WORKSPACE
from evalfleet_registry.refusals import Forbidden

Key = Annotated[str, StringConstraints(min_length=1, max_length=500, pattern=r"^[^\x00]*$")]
"""Text that goes in a column of its own: short enough to index, and without NUL or lone surrogates."""
WorkspaceId = Annotated[str, StringConstraints(pattern=r"^[!-~]{1,128}$")]
Object = dict[str, Any]
SourceType = Literal["git", "atlan", "local", "external"]

_ACTOR = "api_key"
"""The registry has keys, not users."""


class Provenance(TypedDict, total=False):
    source_type: SourceType | None
    source_metadata: Any
    source_id: str | None
    source_uri: str | None
    source_version: str | None
    source_created_at: str | None
    source_created_by: str | None
    source_last_modified_at: str | None
    source_last_modified_by: str | None
    source_synced_at: str | None


class Described(Provenance, total=False):
    display_name: str | None
    description: str | None
    owner_id: str | None
    project_id: str | None
    repo_id: str | None


class NewArtifact(Described):
    name: Key
    workspace_id: WorkspaceId


class ArtifactPatch(TypedDict, total=False):
    name: Key | None
    display_name: str | None
    description: str | None


class Artifact(Described, total=False):
    id: Required[str]
    kind: Required[str]
    name: Required[str]
    workspace_id: Required[str]
    artifact_status: Required[Literal["active", "archived"]]
    created_by: Required[str]
    updated_by: Required[str]
    created_at: Required[str]
    updated_at: Required[str]
    commit_ts: Required[str]
    version_ordinal: Required[int]
    is_latest: Required[bool]
    write_index: int
    etag: str
    content_hash_hex: str


class Stored(Protocol):
    """A row with the `artifact()` columns."""

    def __getattr__(self, name: str) -> Any: ...


def described(body: Mapping[str, Any]) -> Object:
    """What a create body puts in the `envelope` column."""
    return {key: body[key] for key in Described.__annotations__ if body.get(key) is not None}


def patched(row: Stored, patch: Mapping[str, Any]) -> Object:
    """The `name` and `envelope` columns after a PATCH. A null name changes nothing; other nulls clear."""
    changes = {key: patch[key] for key in ("display_name", "description") if key in patch}
    envelope = {key: value for key, value in ((row.envelope or {}) | changes).items() if value is not None}
    return {"name": patch.get("name") or row.name, "envelope": envelope}


def workspace_of(named: str | None, header: str | None) -> str:
    """The workspace of a request whose body or query may name one, as its header may."""
    if named and header and named != header:
        raise Forbidden(f"The request is made in workspace {header!r}, and names workspace {named!r}.")
    return named or header or DEFAULT_WORKSPACE


def view(kind: str, row: Stored, *, version: int = 1, latest: bool = True, **fields: Any) -> Object:
    """An artifact as it is answered. `fields` are its kind's own, and win over the envelope's."""
    updated_at = timestamp(row.updated_at)
    return {
        "id": row.id,
        "kind": kind,
        "name": row.name,
        "display_name": row.name,
        "workspace_id": row.workspace_id,
        "artifact_status": "archived" if row.archived else "active",
        "source_type": "atlan",
        "created_by": _ACTOR,
        "updated_by": _ACTOR,
        "created_at": timestamp(row.created_at),
        "updated_at": updated_at,
        "commit_ts": updated_at,
        "version_ordinal": version,
        "write_index": version,
        "etag": etag(version),
        "is_latest": latest,
        **(row.envelope or {}),
        **fields,
    }


def etag(version: int) -> str:
    return f'"{version}"'


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
