"""The routes that delete an experiment."""

from fastapi import APIRouter, Response

from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.experiments import deletion

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])


@router.post("/experiments/{experiment_id}/deletion")
def plan_deletion(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    """Say what deleting the experiment would do. It is a POST so that a key which may not delete is told now."""
    return json_response(deletion.plan(store, workspace, experiment_id))


@router.delete("/experiments/{experiment_id}")
def delete_experiment(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    deletion.remove(store, workspace, experiment_id)
    return json_response({})


@router.post("/scrub")
def scrub(store: Store) -> Response:
    """Clear what has been deleted out of the store's files."""
    deletion.scrub(store)
    return json_response({})
