"""A suite's leaderboard, from its experiments' summaries and the findings of their comparisons."""

from collections.abc import Callable, Sequence

from evalfleet_core.gates.regression import Pairs
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.suites.leaderboard import LeaderboardRow, leaderboard
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports.findings import findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.suites import rows as suites


def of_suite(database: Database, workspace_id: str, suite_id: str) -> list[LeaderboardRow]:
    with database.read() as conn:
        members = suites.members(conn, suites.get(conn, suite_id, workspace_id).id)
        views = [experiments.view_with_summary(conn, row) for row in members]
    return of_members(database, members, views)


def of_members(
    database: Database,
    members: Sequence[ExperimentRow],
    views: Sequence[Experiment],
    on_case: Callable[[], None] = lambda: None,
) -> list[LeaderboardRow]:
    """Rank some of a suite's experiments, whose `views` have their summaries."""
    by_id = {row.id: row for row in members}

    def pairs_of(best: str, other: str) -> dict[str, Pairs]:
        found = findings(database, Sides(by_id[best], by_id[other]), (), on_case)
        return {name: Pairs.restored(state) for name, state in found["pairs"].items()}

    return leaderboard(views, pairs_of)
