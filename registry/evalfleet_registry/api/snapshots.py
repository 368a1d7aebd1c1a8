"""The routes that store and give code snapshots. A key that can only read may use none of them."""

from typing import Annotated

from fastapi import APIRouter, Body, Request, Response
from starlette.concurrency import run_in_threadpool

from evalfleet_core.snapshots import MAX_PIECES_READ, join_frames, split_frames
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.experiments import snapshots

router = APIRouter(prefix="/fleet/v1/snapshots", tags=["fleet"])


@router.post("/pieces")
async def add_pieces(store: Store, request: Request) -> Response:
    await run_in_threadpool(snapshots.add_pieces, store, split_frames(await request.body()))
    return json_response({})


@router.post("/pieces/read")
def read_pieces(store: Store, digests: Annotated[list[str], Body(max_length=MAX_PIECES_READ)]) -> Response:
    with store.read() as conn:
        return Response(join_frames(snapshots.frames(conn, digests)), media_type="application/octet-stream")


@router.put("/{digest}")
def offer_snapshot(store: Store, digest: str, listing: Annotated[list[str], Body()]) -> Response:
    """Answer with pieces that the store lacks. Send those and ask again, until there are none."""
    return json_response(snapshots.offer(store, digest, listing))


@router.get("/{digest}")
def get_snapshot(store: Store, digest: str) -> Response:
    with store.read() as conn:
        return json_response(snapshots.listing(conn, digest))
