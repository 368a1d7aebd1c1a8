"""The routes that start, dispatch and end an experiment."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from evalfleet_core.model.experiments import CaseBatch, Dispatch, NewExperiment, Takeover
from evalfleet_core.model.scalars import Name, Positive
from evalfleet_core.model.working import Ending
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments import snapshots
from evalfleet_registry.store.scheduling import dispatch, lifecycle, upkeep, uptime

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])


@router.put("/snapshots/{digest}")
async def put_snapshot(store: Store, digest: str, request: Request) -> Response:
    def put(archive: bytes) -> None:
        with store.write() as conn:
            snapshots.put(conn, digest, archive)

    await run_in_threadpool(put, await request.body())
    return json_response({})


@router.post("/experiments")
def create_experiment(store: Store, workspace: Workspace, new: NewExperiment) -> Response:
    with store.write() as conn:
        lifecycle.create(conn, workspace, new)
    return json_response({})


@router.post("/experiments/{experiment_id}/cases")
def add_cases(store: Store, workspace: Workspace, experiment_id: str, batch: CaseBatch) -> Response:
    with store.write() as conn:
        lifecycle.add_cases(conn, experiments.get(conn, experiment_id, workspace, lock=True), batch)
    return json_response({})


@router.post("/experiments/{experiment_id}/seal")
def seal(store: Store, workspace: Workspace, experiment_id: str, case_count: Positive) -> Response:
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        if not experiment.sealed:
            lifecycle.seal(conn, experiment, case_count)
        return json_response(experiments.view_with_summary(conn, experiments.get(conn, experiment_id)))


@router.post("/experiments/{experiment_id}/dispatch")
async def take_due(
    store: Store,
    workspace: Workspace,
    request: Request,
    experiment_id: str,
    driver_id: str,
    wait_s: Annotated[float, Query(ge=0, le=1)] = 0,
) -> Response:
    def take() -> Dispatch:
        clock = uptime.tick(store)
        with store.write() as conn:
            experiment = experiments.get(conn, experiment_id, workspace, lock=True)
            due = dispatch.dispatch(conn, experiment, driver_id, clock)
        upkeep.after_dispatch(store, experiment, len(due["trials"]))
        return due

    await request.app.state.activity.wait(experiment_id, wait_s)
    due = await run_in_threadpool(take)
    request.app.state.activity.expect(experiment_id, due["spare"] // 2)
    return json_response(due)


@router.post("/experiments/{experiment_id}/pause")
def pause(store: Store, workspace: Workspace, experiment_id: str, reason: Name) -> Response:
    with store.write() as conn:
        lifecycle.pause(conn, experiments.get(conn, experiment_id, workspace, lock=True), reason)
        return json_response(experiments.view(experiments.get(conn, experiment_id)))


@router.post("/experiments/{experiment_id}/resume")
def resume(store: Store, workspace: Workspace, experiment_id: str, takeover: Takeover) -> Response:
    with store.write() as conn:
        lifecycle.resume(conn, experiments.get(conn, experiment_id, workspace, lock=True), takeover)
        return json_response(experiments.view(experiments.get(conn, experiment_id)))


@router.post("/experiments/{experiment_id}/end")
async def end(
    store: Store, workspace: Workspace, request: Request, experiment_id: str, ending: Ending
) -> Response:
    ended = await run_in_threadpool(lifecycle.end, store, workspace, experiment_id, ending["failure"])
    request.app.state.activity.note(experiment_id)
    return json_response(ended)


@router.get("/running")
def fleet_experiments(store: Store) -> Response:
    with store.read() as conn:
        return json_response([(row.workspace_id, row.id) for row in experiments.on_the_fleet(conn)])
