"""The route that gives an experiment's error groups, flaky cases, histograms and slices."""

from fastapi import APIRouter, Response

from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.reports import breakdown

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])


@router.get("/experiments/{experiment_id}/breakdown")
def get_breakdown(store: Store, workspace: Workspace, experiment_id: str, by: str | None = None) -> Response:
    breakdown.settle(store, workspace, experiment_id)
    with store.read() as conn:
        return json_response(breakdown.read(conn, experiments.get(conn, experiment_id, workspace), by))
