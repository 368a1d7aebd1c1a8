"""The route that fills a retry or a rescore from its source."""

from fastapi import APIRouter, Response

from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling import copying

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])


@router.post("/experiments/{experiment_id}/copy")
def copy_from_source(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    """Copy the next batch. Call it until the experiment that it gives is sealed."""
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        if not experiment.sealed:
            copying.copy_batch(conn, experiment)
        return json_response(experiments.view(experiments.get(conn, experiment_id)))
