"""The route that hands out rate-limit permits. Repeating a request only wastes some."""

from typing import Annotated

from fastapi import APIRouter, Body, Response

from evalfleet_core.base.checks import MAX_NAME_CHARS
from evalfleet_core.model.permits import MAX_BURST, MAX_COUNT, MAX_RATE, MIN_RATE, RateLimit
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.scheduling import permits

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])


@router.post("/permits")
def reserve_permits(
    store: Store,
    workspace: Workspace,
    name: Annotated[str, Body(max_length=MAX_NAME_CHARS, pattern=r"^[^\x00]+$")],
    requests_per_s: Annotated[float, Body(ge=MIN_RATE, le=MAX_RATE)],
    burst: Annotated[int, Body(ge=1, le=MAX_BURST)],
    count: Annotated[int, Body(ge=0, le=MAX_COUNT)],
) -> Response:
    with store.write() as conn:
        moment, times = permits.reserve(conn, workspace, RateLimit(name, requests_per_s, burst), count)
    return json_response({"now": moment, "times": times})
