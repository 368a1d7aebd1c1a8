"""The first page, and the way from two ticked runs to their comparison."""

import time
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from evalfleet_core.model.scalars import Status
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.verdicts import judging
from evalfleet_registry.viewer import forms, runs
from evalfleet_registry.viewer.home import overview
from evalfleet_registry.viewer.pages import Workspace, link, render

router = APIRouter()

PAGE_SIZE = 25
_JUDGING_S = 0.3
_JUDGED_AT_ONCE = 200


@router.get("/")
def list_page(
    request: Request,
    store: Store,
    workspace: Workspace,
    name: str = "",
    subject: str = "",
    dataset: str = "",
    status: Literal[Status, ""] = "",
    verdict: Literal[listing.Judged, ""] = "",
    like: str = "",
    page: Annotated[int, Query(ge=1, le=10**6)] = 1,
) -> Response:
    unjudged = _judge_some(store, workspace)
    offset = (page - 1) * PAGE_SIZE
    with store.read() as conn:
        with forms.field("dataset"):
            dataset_id = datasets.find(conn, workspace, dataset).id if dataset else None
        wanted = listing.Filter(
            name=name or None,
            subject_id=subject or None,
            dataset_id=dataset_id,
            status=status or None,
            verdict=verdict or None,
        )
        rows, total = listing.offset_page(conn, workspace, wanted, artifacts.Window(PAGE_SIZE, offset))
    rows = [judging.settled(store, row) for row in rows]
    has_overview = page == 1 and total and replace(wanted, name=None) == listing.Filter()
    with store.read() as conn:
        fleet = runs.running(conn, workspace)
        listed, choices = runs.listed(conn, rows, fleet), listing.choices(conn, workspace, wanted)
        found = overview.read(conn, workspace, wanted.name, like, fleet) if has_overview else None
    return render(
        request,
        "home/page.html",
        live=page == 1,
        overview=found,
        unjudged=unjudged,
        rows=listed,
        total=total,
        offset=offset,
        page=page,
        wanted=wanted,
        filtered=wanted != listing.Filter(),
        choices=choices,
    )


@router.get("/compare/picked")
def compare_picked(
    request: Request, store: Store, workspace: Workspace, pick: Annotated[list[str] | None, Query()] = None
) -> Response:
    """Go to the comparison of two ticked experiments, with the earlier as the baseline."""
    if pick is None or len(pick) != 2:
        raise forms.BadValue("pick", f"A comparison takes two experiments, not {len(pick or ())}.", path="/")
    with store.read() as conn:
        picked = [experiments.get(conn, one, workspace) for one in pick]
    earlier, later = sorted(picked, key=lambda row: row.key)
    return RedirectResponse(link(request, "/compare", baseline=earlier.id, candidate=later.id), 303)


def _judge_some(store: Database, workspace_id: str) -> int:
    """Give a verdict to the latest runs that the first release stored without one. Return how many are left."""
    deadline = time.monotonic() + _JUDGING_S
    with store.read() as conn:
        rows, left = listing.offset_page(
            conn, workspace_id, listing.Filter(verdict="owed"), artifacts.Window(_JUDGED_AT_ONCE, 0)
        )
    for row in rows:
        judging.settled(store, row)
        left -= 1
        if time.monotonic() > deadline:
            break
    return left
