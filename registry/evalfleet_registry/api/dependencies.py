"""What routes are given. Each is async only so that FastAPI does not hand it to a thread."""

from typing import Annotated, cast

from fastapi import Depends, Request

from evalfleet._settings import DEFAULT_WORKSPACE
from evalfleet_registry.store.database import Database


async def _store(request: Request) -> Database:
    return cast(Database, request.app.state.database)


async def _workspace(request: Request) -> str:
    return request.headers.get("x-atlan-workspace-id") or DEFAULT_WORKSPACE


Store = Annotated[Database, Depends(_store)]
Workspace = Annotated[str, Depends(_workspace)]
