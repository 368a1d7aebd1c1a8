"""The route that takes a body in parts. `http.body_limits` joins them when the request that they belong to comes."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from starlette.concurrency import run_in_threadpool

from evalfleet_core.model.scalars import Count
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store import uploads

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])


@router.put("/uploads/{upload_id}")
async def put_part(
    store: Store, request: Request, upload_id: Annotated[str, Path(pattern="^[0-9a-f]{32}$")], start: Count
) -> Response:
    await run_in_threadpool(uploads.put, store, upload_id, start, await request.body())
    return json_response({})
