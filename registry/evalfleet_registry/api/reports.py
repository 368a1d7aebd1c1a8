"""The routes that break an experiment down, and that compare two. A key that can only read may call them."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from evalfleet_core.model.experiments import Gates
from evalfleet_core.model.scalars import Count
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.reports import breakdown, case, comparison

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])


@router.get("/experiments/{experiment_id}/breakdown")
def get_breakdown(store: Store, workspace: Workspace, experiment_id: str, by: str | None = None) -> Response:
    breakdown.settle(store, workspace, experiment_id)
    with store.read() as conn:
        return json_response(breakdown.read(conn, experiments.get(conn, experiment_id, workspace), by))


@router.get("/compare")
def compare(
    store: Store,
    workspace: Workspace,
    baseline: str,
    candidate: str,
    tolerance: Annotated[float, Query(ge=0, allow_inf_nan=False)] = 0,
    per_case: bool = False,
    max_errors: str = "0",
) -> Response:
    gates: Gates = {"tolerance": tolerance, "per_case": per_case}
    return json_response(comparison.compare(store, workspace, baseline, candidate, gates, max_errors))


@router.get("/compare/case")
def compare_case(
    store: Store,
    workspace: Workspace,
    baseline: str,
    candidate: str,
    case_id: str,
    trial: Count | None = None,
) -> Response:
    with store.read() as conn:
        pair = comparison.resolve(conn, workspace, baseline, candidate)
        return json_response(case.compare_case(conn, *pair, case_id, trial))
