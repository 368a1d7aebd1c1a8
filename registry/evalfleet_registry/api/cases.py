"""The routes by which a rescore reads its source's cases, and gives some of them another `expected`."""

from fastapi import APIRouter

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])
