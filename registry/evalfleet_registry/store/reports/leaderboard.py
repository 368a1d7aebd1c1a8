"""A suite's leaderboard, from its experiments' summaries and the findings of their comparisons."""

from evalfleet_core.gates.regression import Pairs
from evalfleet_core.suites.leaderboard import LeaderboardRow, leaderboard
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.reports.findings import findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.suites import rows as suites


def of_suite(database: Database, workspace_id: str, suite_id: str) -> list[LeaderboardRow]:
    with database.read() as conn:
        members = {row.id: row for row in suites.members(conn, suites.get(conn, suite_id, workspace_id).id)}
        views = [experiments.view_with_summary(conn, row) for row in members.values()]

    def pairs_of(best: str, other: str) -> dict[str, Pairs]:
        found = findings(database, Sides(members[best], members[other]))
        return {name: Pairs.restored(state) for name, state in found["pairs"].items()}

    return leaderboard(views, pairs_of)
