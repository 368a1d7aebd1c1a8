"""The route by which a rescore reads its source's cases, to give them the eval's present `expected`."""

from fastapi import APIRouter, Response

from evalfleet_registry.api.reading import Cursor, PageSize
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments import rows as experiments

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])


@router.get("/experiments/{experiment_id}/cases")
def list_cases(
    store: Store, workspace: Workspace, experiment_id: str, cursor: Cursor = None, limit: PageSize = 1000
) -> Response:
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
        items, last = cases.page(conn, experiment, -1 if cursor is None else cursor, limit)
    return json_response({"items": items, "next_cursor": last})
