"""The routes that workers call."""

from collections import Counter
from typing import Annotated

from fastapi import APIRouter, Body, Request, Response
from starlette.concurrency import run_in_threadpool

from evalfleet_core.base.values import to_json
from evalfleet_core.model.scalars import Count
from evalfleet_core.model.working import Heartbeat, Sync, Synced
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.db.database import DiskFull
from evalfleet_registry.store.experiments import results, snapshots
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling import disk, sync, uptime, workers
from evalfleet_registry.store.traces import rows as traces

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])

_MAX_PAGE = 1000


@router.get("/snapshots/{digest}")
def get_snapshot(store: Store, digest: str) -> Response:
    with store.read() as conn:
        return Response(snapshots.get(conn, digest), media_type="application/zip")


@router.post("/sync")
async def apply_sync(store: Store, request: Request, body: Sync) -> Response:
    committing = Counter(commit["experiment_id"] for commit in body["commits"])

    def apply() -> Synced:
        try:
            with store.write() as conn:
                return sync.apply(conn, body)
        except DiskFull:
            disk.pause_as_full(store, committing)
            raise

    synced = await run_in_threadpool(apply)
    for experiment_id, count in committing.items():
        request.app.state.activity.note(experiment_id, count)
    return json_response(synced)


@router.post("/heartbeat")
def heartbeat(store: Store, beat: Heartbeat) -> Response:
    uptime.tick(store)
    with store.write() as conn:
        return json_response(workers.heartbeat(conn, beat))


@router.get("/experiments/{experiment_id}/receipts")
def receipts(store: Store, workspace: Workspace, experiment_id: str, start: Count, stop: Count) -> Response:
    with store.read() as conn:
        key = experiments.get(conn, experiment_id, workspace).key
        return json_response(results.receipts(conn, key, start, min(stop, start + _MAX_PAGE)))


@router.post("/experiments/{experiment_id}/traces/read")
def read_traces(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    trace_ids: Annotated[list[str], Body(max_length=_MAX_PAGE)],
) -> Response:
    with store.read() as conn:
        found = traces.read(conn, experiments.get(conn, experiment_id, workspace).key, trace_ids)
    # Spans are stored as JSON text, and go out without being decoded.
    members = (f"{to_json(trace_id)}:{spans}" for trace_id, spans in found.items())
    return Response(f"{{{','.join(members)}}}", media_type="application/json")
