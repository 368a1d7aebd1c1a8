"""Offset pages, and the search body that asks for one."""

from collections.abc import Callable
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import Depends, Query, Response
from pydantic import Field, StrictInt
from sqlalchemy import Row
from typing_extensions import TypedDict

from evalfleet_registry.atlan.envelope import Object, WorkspaceId
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import InvalidQuery
from evalfleet_registry.store.artifacts import Page, Window

DEFAULT_LIMIT = 50
MAX_LIMIT = 500
MAX_OFFSET = 10_000

Item = TypeVar("Item")


class Position(TypedDict):
    limit: int
    offset: int
    total: int


class OffsetPage(TypedDict, Generic[Item]):
    """For `response_model=OffsetPage[...]`, which only documents, since routes answer with a `Response`."""

    items: list[Item]
    page: Position


class Search(TypedDict, total=False):
    query: Annotated[str, Field(max_length=1000)] | None
    workspace_id: WorkspaceId | None
    limit: StrictInt | None
    offset: StrictInt | None
    cursor: str | None
    sorts: Annotated[list[str], Field(max_length=10)] | None
    strategy: Literal["fts", "vector", "hybrid"] | None


async def _listed(
    limit: Annotated[int, Query(description=f"At most {MAX_LIMIT} are given.")] = DEFAULT_LIMIT,
    offset: Annotated[int, Query(description=f"At most {MAX_OFFSET:,}.")] = 0,
    sort: Annotated[str, Query(max_length=200, description="Fields, by commas. `-` reverses one.")] = "",
) -> Window:
    return _window(limit, offset, sort.split(","))


Listed = Annotated[Window, Depends(_listed)]


def searched(search: Search) -> Window:
    if search.get("cursor"):
        raise InvalidQuery("Search gives no cursors. Page with `offset`.")
    limit = search.get("limit")
    return _window(
        DEFAULT_LIMIT if limit is None else limit, search.get("offset") or 0, search.get("sorts") or []
    )


def answer(page: Page, window: Window, view: Callable[[Row[Any]], Object]) -> Response:
    position = {"limit": window.limit, "offset": window.offset, "total": page.total}
    return json_response({"items": [view(row) for row in page.rows], "page": position})


def _window(limit: int, offset: int, sort: list[str]) -> Window:
    if not 0 <= offset <= MAX_OFFSET:
        raise InvalidQuery(
            f"`offset` must be from 0 to {MAX_OFFSET:,}. The cursor routes under /fleet/v1 have no row limit."
        )
    if limit < 0:
        raise InvalidQuery("`limit` cannot be negative.")
    return Window(max(1, min(limit, MAX_LIMIT)), offset, [field.strip() for field in sort if field.strip()])
