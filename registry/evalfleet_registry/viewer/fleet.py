"""What the fleet is doing now."""

from fastapi import APIRouter, Request, Response

from evalfleet_core.wording import fleet as wording
from evalfleet_registry.store.scheduling import status
from evalfleet_registry.viewer.pages import Store, Workspace, render

router = APIRouter()


@router.get("/fleet")
def fleet_page(request: Request, store: Store, workspace: Workspace) -> Response:
    with store.read() as conn:
        fleet = status.read(conn, workspace)
    names = {one["experiment_id"]: one["name"] for one in fleet["experiments"]}
    return render(request, "fleet.html", live=True, fleet=fleet, names=names, wording=wording)
