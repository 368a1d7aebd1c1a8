"""The routes that break an experiment down, compare two, rank a suite's arms, and choose baselines."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from evalfleet_core.base.errors import InputError
from evalfleet_core.gates.thresholds import parse_bounds
from evalfleet_core.model.baselines import BaselineRequest
from evalfleet_core.model.experiments import Gates, Takeover
from evalfleet_core.model.scalars import Count, Positive
from evalfleet_core.model.selection import Trouble
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import InvalidQuery
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.fresh import explaining
from evalfleet_registry.store.reports import breakdown, case, leaderboard
from evalfleet_registry.store.verdicts import choosing, comparison, history, troubled
from evalfleet_registry.store.verdicts.judging import Terms

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])

Ceiling = Annotated[float | None, Query(ge=0, allow_inf_nan=False)]
Bounds = Annotated[list[str] | None, Query(description="NAME=VALUE")]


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
    min_score: Bounds = None,
    max_score: Bounds = None,
    max_total_cost_usd: Ceiling = None,
    max_p90_latency_s: Ceiling = None,
) -> Response:
    gates: Gates = {"tolerance": tolerance, "per_case": per_case}
    try:
        gates["min_scores"] = parse_bounds("min_score", min_score or ())
        gates["max_scores"] = parse_bounds("max_score", max_score or ())
    except InputError as error:
        raise InvalidQuery(str(error)) from None
    if max_total_cost_usd is not None:
        gates["max_total_cost_usd"] = max_total_cost_usd
    if max_p90_latency_s is not None:
        gates["max_p90_latency_s"] = max_p90_latency_s
    return json_response(comparison.compare(store, workspace, baseline, candidate, Terms(gates, max_errors)))


@router.get("/experiments/{experiment_id}/comparison")
def own_comparison(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
    return json_response(comparison.behind_verdict(store, experiment))


@router.get("/compare/case")
def compare_case(
    store: Store,
    workspace: Workspace,
    baseline: str,
    candidate: str,
    case_id: str,
    trial: Count | None = None,
) -> Response:
    pair, _ = choosing.for_comparison(store, workspace, baseline, candidate)
    with store.read() as conn:
        return json_response(case.compare_case(conn, *pair, case_id, trial))


@router.get("/experiments/{experiment_id}/troubled")
def troubled_cases(store: Store, workspace: Workspace, experiment_id: str, trouble: Trouble) -> Response:
    """Name the cases that `run --failing` or `run --regressed` selects."""
    return json_response(troubled.case_names(store, workspace, experiment_id, trouble))


@router.post("/experiments/{experiment_id}/explanation")
def explain(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    number: Positive,
    driver: Takeover,
    within_run: bool = False,
) -> Response:
    """Take the next step of an explanation. Drive the experiments that it is waiting for, and call it again."""
    return json_response(explaining.step(store, workspace, experiment_id, number, driver, within_run))


@router.get("/suites/{suite_id}/leaderboard")
def get_leaderboard(store: Store, workspace: Workspace, suite_id: str) -> Response:
    return json_response({"leaderboard": leaderboard.of_suite(store, workspace, suite_id)})


@router.post("/baseline")
def find_baseline(store: Store, workspace: Workspace, request: BaselineRequest) -> Response:
    return json_response(choosing.for_new_run(store, workspace, request))


@router.post("/experiments/{experiment_id}/accept")
def accept(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    return json_response(experiments.view(history.accept(store, workspace, experiment_id)))
