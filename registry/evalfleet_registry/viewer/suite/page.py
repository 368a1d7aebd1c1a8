"""A suite's page: its stored verdict, its leaderboard with a plot of score against cost, and its experiments."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from evalfleet_core.gates.regression import Pairs
from evalfleet_core.suites.arms import member_label, settings_label
from evalfleet_core.suites.cost import fresh_trials_of, spent_by_suite
from evalfleet_core.suites.leaderboard import (
    LEGEND,
    ArmScore,
    LeaderboardRow,
    by_eval,
    leaderboard,
    marks,
    score_names,
)
from evalfleet_core.wording import stall_of
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports.leaderboard import of_members
from evalfleet_registry.store.suites import rows as suites
from evalfleet_registry.viewer import background, runs
from evalfleet_registry.viewer.pages import PageNumber, Workspace, paged, render
from evalfleet_registry.viewer.suite import plot

router = APIRouter()

EXPERIMENTS_PER_PAGE = 50
_BOARDS_PER_PAGE = 8
_ARMS_SHOWN = 50
_WAIT_S = 0.3


class Place(NamedTuple):
    """One arm in one score."""

    row: LeaderboardRow
    score: ArmScore
    label: str
    marks: list[str]


class Board(NamedTuple):
    """One eval's arms, ranked in one of its scores."""

    name: str
    score: str
    scores: list[str]
    places: list[Place]
    left_out: int
    plot: plot.Plot | None


@router.get("/suites/{reference}")
def suite_page(
    request: Request,
    store: Store,
    workspace: Workspace,
    reference: str,
    score: str = "",
    boards: PageNumber = 1,
    page: PageNumber = 1,
) -> Response:
    with store.read() as conn:
        found = suites.find(conn, workspace, reference)
        everything = suites.everything(conn, found.id)
        suite, members = suites.view_of(found, everything), list(filter(suites.is_member, everything))
        failing = set(suite["verdict"]["failing"] if suite["verdict"] else ())
        shown = paged(sorted(members, key=lambda row: row.id not in failing), page, EXPERIMENTS_PER_PAGE)
        fleet = runs.running(conn, workspace)
        shown = shown._replace(rows=runs.listed(conn, shown.rows, fleet))
    ranked = [row for row in members if row.summary and row.required_plan.get("sweep_keys")]
    names = paged(list(dict.fromkeys(row.title for row in ranked)), boards, _BOARDS_PER_PAGE)
    rows, is_tested = _leaderboard(store, [row for row in ranked if row.title in names.rows])
    return render(
        request,
        "suite.html",
        live=suite["status"] == "running" or not is_tested,
        suite=suite,
        started_at=found.created_at,
        stalls=sorted({stall["message"] for row in everything if (stall := stall_of(fleet.get(row.id)))}),
        cost=spent_by_suite(suite),
        fresh_trials=fresh_trials_of(suite["experiments"]),
        member_label=member_label,
        experiments=shown,
        boards=names._replace(rows=[_board(name, arms, score) for name, arms in by_eval(rows).items()]),
        is_tested=is_tested,
        legend=LEGEND,
    )


def _leaderboard(store: Database, members: Sequence[ExperimentRow]) -> tuple[list[LeaderboardRow], bool]:
    """Rank the arms, and say whether each has been tested against the best. That takes a pass over their results."""
    views = list(map(experiments.view, members))
    if not members:
        return [], True
    key = "leaderboard", *(row.id for row in members)
    found = background.result_or_reading(
        store, key, lambda on_case: of_members(store, members, views, on_case), _WAIT_S
    )
    if isinstance(found, background.Reading):
        return leaderboard(views, lambda best, other: defaultdict(Pairs)), False
    return found, True


def _board(name: str, arms: Sequence[LeaderboardRow], wanted: str) -> Board:
    scores = score_names(arms)
    score = wanted if wanted in scores else next(iter(scores), "")
    places = [
        Place(row, own, settings_label(row["arm"]), marks(row, own))
        for row in arms
        if (own := row["scores"].get(score))
    ]
    places.sort(key=lambda place: place.score["rank"] or len(arms) + 1)
    drawn = plot.draw([(place.row, place.score) for place in places])
    return Board(name, score, scores, places[:_ARMS_SHOWN], len(places[_ARMS_SHOWN:]), drawn)
