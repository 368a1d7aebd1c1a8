"""The routes of a suite."""

from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from evalfleet_core.model.scalars import Name
from evalfleet_core.model.working import BEATS_PER_LEASE, MAX_ERROR_CHARS
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.suites import dispatch, lifecycle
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


@router.post("/suites/{suite_id}/dispatch")
async def take_due_of_suite(
    store: Store,
    workspace: Workspace,
    request: Request,
    suite_id: str,
    driver_id: str,
    watched: Annotated[list[Name], Body()],
    wait_s: Annotated[float, Query(ge=0, le=1)] = 0,
    broker_error: Annotated[str | None, Body(max_length=MAX_ERROR_CHARS)] = None,
) -> Response:
    activity = request.app.state.activity
    await activity.wait(suite_id, min(wait_s, store.lease_s / BEATS_PER_LEASE))
    dues = await run_in_threadpool(
        dispatch.take_due, store, workspace, suite_id, driver_id, broker_error, watched
    )
    for due in dues:
        activity.pass_on(due["experiment"]["experiment_id"], suite_id)
    activity.expect(suite_id, max((due["spare"] for due in dues), default=0) // 2)
    return json_response(dues)


@router.post("/suites/{suite_id}/pause")
def pause_suite(store: Store, workspace: Workspace, suite_id: str, reason: Name) -> Response:
    with store.write() as conn:
        suite = suites.get(conn, suite_id, workspace, lock=True)
        lifecycle.pause(conn, suite, reason)
        return json_response(suites.view(conn, suite, summary=False))


@router.post("/suites/{suite_id}/cancel")
def cancel_suite(store: Store, workspace: Workspace, suite_id: str, reason: Name) -> Response:
    lifecycle.cancel(store, workspace, suite_id, reason)
    with store.read() as conn:
        return json_response(suites.view(conn, suites.get(conn, suite_id)))


@router.delete("/suites/{suite_id}")
def delete_suite(store: Store, workspace: Workspace, suite_id: str) -> Response:
    lifecycle.remove(store, workspace, suite_id)
    return json_response({})
