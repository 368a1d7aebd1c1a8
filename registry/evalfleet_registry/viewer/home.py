"""The list of experiments."""

import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from evalfleet_core.base.figures import cost
from evalfleet_core.model.experiments import Experiment, Tally
from evalfleet_core.model.scalars import Status
from evalfleet_core.wording.fleet import Outlook, outlook
from evalfleet_registry.refusals import Invalid
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling.status import read as read_status
from evalfleet_registry.viewer import trends
from evalfleet_registry.viewer.pages import Store, Workspace, link, render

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
        previous = listing.previous_ids(conn, workspace, rows)
        choices = listing.choices(conn, workspace, wanted)
        running = read_status(conn, workspace)["experiments"]
        charts = trends.charts(conn, workspace, wanted) if page == 1 else []
    outlooks = {one["experiment_id"]: outlook(one) for one in running}
    return render(
        request,
        "home.html",
        live=page == 1,
        rows=[_row(experiments.view(row), previous.get(row.id), outlooks.get(row.id)) for row in rows],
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
    """The earlier of the two is the baseline."""
    if pick is None or len(pick) != 2:
        raise Invalid(f"A comparison takes two experiments, not {len(pick or ())}. Go back and tick two.")
    with store.read() as conn:
        earlier, later = sorted(
            (experiments.get(conn, one, workspace) for one in pick), key=lambda row: row.key
        )
    return RedirectResponse(link(request, "/compare", baseline=earlier.id, candidate=later.id), 303)


def _row(experiment: Experiment, previous_id: str | None, prospect: Outlook | None) -> dict[str, Any]:
    """Until an experiment ends its figures come from its tally, since a summary would read every result."""
    summary, tally = experiment["summary"] or {}, experiment["tally"]
    so_far = {name: {"value": value, "ci95": None} for name, value in tally["scores"].items()}
    advancing = prospect is not None and not prospect.stalled
    ended_at = experiment["finished_at"] or (time.time() if advancing else None)
    return {
        **experiment,
        "previous_id": previous_id,
        "outlook": prospect,
        "stats": summary.get("stats", so_far),
        "errors": summary.get("errors", experiment["progress"]["done"] - tally["outcomes"].get("ok", 0)),
        "cost": _spent(tally, summary.get("usage", {})),
        "duration_s": ended_at and ended_at - experiment["started_at"],
    }


def _spent(tally: Tally, usage: dict[str, Any]) -> str | None:
    """The whole bill, with the scorers' share. None if no model was called."""
    known_usd, unpriced = tally.get("cost_usd"), tally.get("unpriced")
    if known_usd or unpriced:
        return cost({"cost_usd": None if unpriced else known_usd, "known_cost_usd": known_usd})
    return cost(usage) if usage.get("llm_calls") else None
