"""The routes by which a run reads what an experiment pinned: its cases, config, recordings and its package lists."""

from fastapi import APIRouter, Response

from evalfleet_core.model.packages import Packages
from evalfleet_registry.api.reading import Cursor, PageSize
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.experiments import cases, listing, packages
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.traces import recordings

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])


@router.get("/experiments/{experiment_id}/cases")
def list_cases(
    store: Store, workspace: Workspace, experiment_id: str, cursor: Cursor = None, limit: PageSize = 1000
) -> Response:
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
        items, last = cases.page(conn, experiment, -1 if cursor is None else cursor, limit)
    return json_response({"items": items, "next_cursor": last})


@router.get("/experiments/{experiment_id}/case")
def get_case(store: Store, workspace: Workspace, experiment_id: str, case_id: str) -> Response:
    with store.read() as conn:
        bodies = cases.bodies(conn, experiments.get(conn, experiment_id, workspace).key, [case_id])
    if case_id not in bodies:
        raise NotFound(f"{experiment_id} has no case {case_id!r}.")
    return json_response({"body": bodies[case_id]})


@router.get("/experiments/{experiment_id}/recordings")
def check_recordings(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    """Answer `no_recordings`, with the reason, if the experiment cannot have any."""
    with store.read() as conn:
        recordings.require(conn, experiment := experiments.get(conn, experiment_id, workspace))
        return json_response({"seems_unrecorded": recordings.seems_unrecorded(conn, experiment)})


@router.put("/experiments/{experiment_id}/packages")
def add_packages(store: Store, workspace: Workspace, experiment_id: str, versions: Packages) -> Response:
    with store.write() as conn:
        # An experiment that has ended takes no more results, and may be about to be deleted.
        if (experiment := experiments.get(conn, experiment_id, workspace, lock=True)).status == "running":
            packages.add(conn, experiment.key, versions)
    return json_response({})


@router.get("/experiments/{experiment_id}/packages")
def list_packages(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    """Give the Python and package versions behind each digest that a result's `packages` holds."""
    with store.read() as conn:
        return json_response(packages.read(conn, experiments.get(conn, experiment_id, workspace).key))


@router.post("/experiments/{experiment_id}/config")
def read_config(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    """Give the config as an earlier release stored it, secrets and all. It is a POST, so the read key cannot ask."""
    with store.read() as conn:
        return json_response(listing.unmasked_config(conn, experiments.get(conn, experiment_id, workspace)))
