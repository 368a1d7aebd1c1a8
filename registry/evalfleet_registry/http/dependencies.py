"""What routes are given. Each is async only so that FastAPI does not hand it to a thread."""

from typing import Annotated, cast

from fastapi import Depends, Request

from evalfleet_core.base.settings import DEFAULT_WORKSPACE
from evalfleet_registry.refusals import Invalid
from evalfleet_registry.store.db.database import Database

MAX_WORKSPACE_CHARS = 128


async def _store(request: Request) -> Database:
    return cast(Database, request.app.state.database)


async def _workspace_header(request: Request) -> str | None:
    named = request.headers.get("x-atlan-workspace-id")
    if named and len(named) > MAX_WORKSPACE_CHARS:
        raise Invalid(f"A workspace's id has at most {MAX_WORKSPACE_CHARS} characters.")
    return named or None


async def _workspace(request: Request) -> str:
    return await _workspace_header(request) or DEFAULT_WORKSPACE


Store = Annotated[Database, Depends(_store)]
Workspace = Annotated[str, Depends(_workspace)]
WorkspaceHeader = Annotated[str | None, Depends(_workspace_header)]
"""The header alone, for a route whose body or query may name the workspace instead."""
