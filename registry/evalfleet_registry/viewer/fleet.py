"""The page of what a workspace's fleet is doing."""

from fastapi import APIRouter, Request, Response

from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.store.scheduling.status import read as read_status
from evalfleet_registry.viewer.pages import Workspace, render

router = APIRouter()


@router.get("/fleet")
def fleet_page(request: Request, store: Store, workspace: Workspace) -> Response:
    with store.read() as conn:
        status = read_status(conn, workspace)
    names = {one["experiment_id"]: one["name"] for one in status["experiments"]}
    return render(request, "fleet.html", live=True, fleet=status, names=names)
