"""The routes of a suite."""

from fastapi import APIRouter, Response

from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.suites import lifecycle
from evalfleet_registry.store.suites import rows as suites

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])


@router.get("/suite")
def find_suite(store: Store, workspace: Workspace, ref: str, summary: bool = True) -> Response:
    with store.read() as conn:
        return json_response(suites.view(conn, suites.find(conn, workspace, ref), summary=summary))


@router.put("/suites/{suite_id}")
def create_suite(store: Store, workspace: Workspace, suite_id: str) -> Response:
    with store.write() as conn:
        lifecycle.create(conn, workspace, suite_id)
    return json_response({})


@router.post("/suites/{suite_id}/seal")
def seal_suite(store: Store, workspace: Workspace, suite_id: str) -> Response:
    with store.write() as conn:
        suite = suites.get(conn, suite_id, workspace, lock=True)
        lifecycle.seal(conn, suite)
        return json_response(suites.view(conn, suite))
