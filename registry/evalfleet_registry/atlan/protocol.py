"""The conventions that all of the Atlan protocol's artifacts follow: their envelope, offset pages and bulk creation.

Routes answer with a `Response`, so a type that is given as their `response_model` only documents.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any, Generic, Literal, NotRequired, TypeVar

from fastapi import Depends, Query, Response
from pydantic import Field, SkipValidation, StrictInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from evalfleet_core.base.settings import DEFAULT_WORKSPACE
from evalfleet_registry.http.responses import Problem, json_response, problem_body
from evalfleet_registry.refusals import Forbidden, Invalid, InvalidQuery, Refusal
from evalfleet_registry.store.artifacts import ArtifactRow, Envelope, Object, Page, Window, WorkspaceId
from evalfleet_registry.store.experiments.rows import ExperimentRow

DEFAULT_LIMIT = 50
MAX_LIMIT = 500
_MAX_OFFSET = 10_000
_MAX_BULK_ITEMS = 100
_ACTOR = "api_key"
"""The author of every change, since the registry has keys and no users."""

Item = TypeVar("Item")


class Artifact(Envelope):
    """The fields that every artifact is answered with."""

    id: str
    kind: str
    name: str
    workspace_id: str
    artifact_status: Literal["active", "archived"]
    created_by: str
    updated_by: str
    created_at: str
    updated_at: str
    commit_ts: str
    version_ordinal: int
    is_latest: bool
    write_index: NotRequired[int]
    etag: NotRequired[str]
    content_hash_hex: NotRequired[str]


class Position(TypedDict):
    """Where a page lies among all the rows."""

    limit: int
    offset: int
    total: int


class OffsetPage(TypedDict, Generic[Item]):
    items: list[Item]
    page: Position


class Search(TypedDict, total=False):
    """A request for the artifacts that mention some words."""

    query: Annotated[str, Field(max_length=1000)] | None
    workspace_id: WorkspaceId | None
    limit: StrictInt | None
    offset: StrictInt | None
    cursor: str | None
    sorts: Annotated[list[str], Field(max_length=10)] | None
    strategy: Literal["fts", "vector", "hybrid"] | None


class Bulk(TypedDict, Generic[Item]):
    """A request to create several artifacts. Its items are validated one at a time, and succeed or fail apart."""

    items: Annotated[list[SkipValidation[Item]], Field(max_length=_MAX_BULK_ITEMS)]


class Slot(TypedDict):
    """The outcome of one item of a bulk request."""

    index: int
    status_code: int
    record: NotRequired[Object]
    result: NotRequired[Object]
    error: NotRequired[Problem]


class Slots(TypedDict):
    """The answer to a bulk request."""

    items: list[Slot]


def workspace_of(named: str | None, header: str | None) -> str:
    """Return the workspace of a request whose body or query may name one, as its header may."""
    if named and header and named != header:
        raise Forbidden(f"The request is made in workspace {header!r}, and names workspace {named!r}.")
    return named or header or DEFAULT_WORKSPACE


def view(kind: str, row: ArtifactRow | ExperimentRow, *, version: int = 1, **fields: Any) -> Object:
    """Return an artifact as it is answered. `fields` are its kind's own, and win over the envelope's."""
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
        "is_latest": True,
        **(row.envelope or {}),
        **fields,
    }


def etag(version: int) -> str:
    return f'"{version}"'


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


async def _listed(
    limit: Annotated[int, Query(description=f"At most {MAX_LIMIT} are given.")] = DEFAULT_LIMIT,
    offset: Annotated[int, Query(description=f"At most {_MAX_OFFSET:,}.")] = 0,
    sort: Annotated[str, Query(max_length=200, description="Fields, by commas. `-` reverses one.")] = "",
) -> Window:
    return _window(limit, offset, sort.split(","))


Listed = Annotated[Window, Depends(_listed)]


def window_of(search: Search) -> Window:
    if search.get("cursor"):
        raise InvalidQuery("Search gives no cursors. Page with `offset`.")
    limit, offset, sorts = search.get("limit"), search.get("offset") or 0, search.get("sorts") or []
    return _window(DEFAULT_LIMIT if limit is None else limit, offset, sorts)


def answer_page(page: Page[Item], window: Window, view_of: Callable[[Item], Object]) -> Response:
    position = {"limit": window.limit, "offset": window.offset, "total": page.total}
    return json_response({"items": [view_of(row) for row in page.rows], "page": position})


def _window(limit: int, offset: int, sort: list[str]) -> Window:
    if not 0 <= offset <= _MAX_OFFSET:
        raise InvalidQuery(
            f"`offset` must be from 0 to {_MAX_OFFSET:,}. The cursor routes under /fleet/v1 have no row limit."
        )
    if limit < 0:
        raise InvalidQuery("`limit` cannot be negative.")
    return Window(max(1, min(limit, MAX_LIMIT)), offset, [field.strip() for field in sort if field.strip()])


def answer_bulk(
    body: Bulk[Item], shape: TypeAdapter[Item], field: str, create: Callable[[Item], Object]
) -> Response:
    """Create each item. `create` gives what goes in a slot's `field`, or raises a `Refusal` having written nothing."""
    slots: list[Object] = []
    for index, item in enumerate(body["items"]):
        try:
            slots.append({"index": index, "status_code": 201, field: create(_valid(shape, item))})
        except Refusal as refusal:
            error = problem_body(refusal.status, refusal.code, str(refusal))
            slots.append({"index": index, "status_code": refusal.status, "error": error})
    return json_response({"items": slots}, 207)


def _valid(shape: TypeAdapter[Item], item: Any) -> Item:
    try:
        return shape.validate_python(item)
    except ValidationError as error:
        first = error.errors()[0]
        raise Invalid(f"{'.'.join(map(str, first['loc'])) or 'item'}: {first['msg']}") from None
