"""The pages about a whole workspace: its list of experiments, and what its fleet is doing."""

import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from evalfleet_core import wording
from evalfleet_core.base.figures import cost
from evalfleet_core.model.experiments import Tally
from evalfleet_core.model.scalars import Status
from evalfleet_core.model.summary import Summary
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.refusals import Invalid
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.experiments.tally import errors
from evalfleet_registry.store.scheduling.status import read as read_status
from evalfleet_registry.store.verdicts import judging
from evalfleet_registry.viewer import trends
from evalfleet_registry.viewer.pages import Workspace, link, render

router = APIRouter()

PAGE_SIZE = 25


@router.get("/")
def list_page(
    request: Request,
    store: Store,
    workspace: Workspace,
    name: str = "",
    subject: str = "",
    dataset: str = "",
    status: Literal[Status, ""] = "",
    page: Annotated[int, Query(ge=1, le=10**6)] = 1,
) -> Response:
    offset = (page - 1) * PAGE_SIZE
    with store.read() as conn:
        wanted = listing.Filter(
            name=name or None,
            subject_id=subject or None,
            dataset_id=datasets.find(conn, workspace, dataset).id if dataset else None,
            status=status or None,
        )
        rows, total = listing.offset_page(conn, workspace, wanted, artifacts.Window(PAGE_SIZE, offset))
        comparable = listing.have_earlier(conn, workspace, rows)
        used = {row.baseline_experiment_id for row in rows} | {
            row.verdict["baseline"] for row in rows if row.verdict
        }
        baselines = {row.id for row in listing.remaining(conn, used)}
        choices = listing.choices(conn, workspace, wanted)
        running = read_status(conn, workspace)["experiments"]
        charts = trends.charts(conn, workspace, wanted) if page == 1 else []
    rows = [judging.settled(store, row) for row in rows]
    outlooks = {one["experiment_id"]: wording.outlook(one) for one in running}
    return render(
        request,
        "home.html",
        live=page == 1,
        rows=[_row(row, row.id in comparable, outlooks.get(row.id)) for row in rows],
        baselines=baselines,
        total=total,
        offset=offset,
        page=page,
        wanted=wanted,
        filtered=wanted != listing.Filter(),
        choices=choices,
        charts=charts,
    )


@router.get("/compare/picked")
def compare_picked(
    request: Request, store: Store, workspace: Workspace, pick: Annotated[list[str] | None, Query()] = None
) -> Response:
    """Go to the comparison of two ticked experiments, with the earlier as the baseline."""
    if pick is None or len(pick) != 2:
        raise Invalid(f"A comparison takes two experiments, not {len(pick or ())}. Go back and tick two.")
    with store.read() as conn:
        picked = [experiments.get(conn, one, workspace) for one in pick]
    earlier, later = sorted(picked, key=lambda row: row.key)
    return RedirectResponse(link(request, "/compare", baseline=earlier.id, candidate=later.id), 303)


@router.get("/fleet")
def fleet_page(request: Request, store: Store, workspace: Workspace) -> Response:
    with store.read() as conn:
        status = read_status(conn, workspace)
    names = {one["experiment_id"]: one["name"] for one in status["experiments"]}
    return render(request, "fleet.html", live=True, fleet=status, names=names)


def _row(row: ExperimentRow, has_earlier: bool, outlook: wording.Outlook | None) -> dict[str, Any]:
    """Return a row of the list. A running experiment's is from its tally, as a summary reads every result."""
    experiment, scores = experiments.view(row), row.scores
    summary, tally = experiment["summary"], experiment["tally"]
    so_far = {
        name: {"value": value, "ci95": None, **scores[name].scale.document()}
        for name, value in tally["scores"].items()
    }
    advancing = outlook is not None and not outlook.stalled
    ended_at = experiment["finished_at"] or (time.time() if advancing else None)
    return {
        **experiment,
        "has_earlier": has_earlier,
        "outlook": outlook,
        "stats": summary["stats"] if summary else so_far,
        "errors": summary["errors"] if summary else errors(row.tally),
        "cost": _spent(tally, summary),
        "duration_s": ended_at and ended_at - experiment["started_at"],
    }


def _spent(tally: Tally, summary: Summary | None) -> str | None:
    """Write the whole bill, with the scorers' share, if any model was called."""
    known_usd, unpriced = tally.get("cost_usd"), tally.get("unpriced")
    if known_usd or unpriced:
        return cost({"cost_usd": None if unpriced else known_usd, "known_cost_usd": known_usd})
    return cost(summary["usage"]) if summary and summary["usage"]["llm_calls"] else None
