"""The leaderboard: each eval's arms in order, with those that cannot be told from the best, and the frontier."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from typing_extensions import TypedDict

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.gates.regression import ALPHA, Pairs, exceeds, measure
from evalfleet_core.gates.significance import holm
from evalfleet_core.gates.thresholds import is_metered, latency_s
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.scalars import Status
from evalfleet_core.model.scale import Scale, ScaleKeys
from evalfleet_core.model.summary import Estimate
from evalfleet_core.model.verdict import VerdictResult
from evalfleet_core.suites.arms import arm_of

LEGEND = (
    "tied: a paired test cannot tell it from the best. frontier: no other arm beats it on score and cost."
)

PairsOf = Callable[[str, str], Mapping[str, Pairs]]
"""Given the ids of the best experiment and of another, each score's cases in both."""


class ArmScore(Estimate, ScaleKeys):
    """An arm's headline in one score, and its place. Only a completed arm with a value has a place."""

    rank: int | None
    """From 1. Equal values share a rank."""
    tied_with_best: bool | None
    """Whether the paired test fails to show it worse than the best. None if they share no scored case."""
    adjusted_p_value: float | None
    frontier: bool | None
    """Whether no other arm is as good in both this score and cost, and better in one. None if its cost is unknown."""


class LeaderboardRow(TypedDict):
    """One experiment of a suite."""

    experiment_id: str
    name: str
    arm: dict[str, Any]
    status: Status
    verdict: VerdictResult | None
    scores: dict[str, ArmScore]
    trials: int
    errors: int
    cost_per_trial_usd: float | None
    """The agent's own, since a judge's bill says nothing about which arm to ship."""
    latency_p50_s: float | None
    latency_p90_s: float | None


def leaderboard(members: Sequence[Experiment], pairs_of: PairsOf) -> list[LeaderboardRow]:
    """Return a row for each experiment: the evals in their order, and an eval's arms by its first score."""
    pairs_of = cache(pairs_of)
    rows = []
    for arms in by_eval([_row(member) for member in members]).values():
        completed = [row for row in arms if row["status"] == "completed"]
        names = score_names(completed)
        for name in names:
            _place(completed, name, pairs_of)
        rows += _in_order(arms, names)
    return rows


def by_eval(rows: Sequence[LeaderboardRow]) -> dict[str, list[LeaderboardRow]]:
    grouped: dict[str, list[LeaderboardRow]] = {}
    for row in rows:
        grouped.setdefault(row["name"], []).append(row)
    return grouped


def score_names(rows: Sequence[LeaderboardRow]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["scores"]))


def marks(row: LeaderboardRow, own: ArmScore) -> list[str]:
    """Return the words that mark an arm in one score."""
    if row["status"] != "completed":
        return ["failed" if row["status"] == "failed" else "unfinished"]
    place = "best" if own["rank"] == 1 else "tied" if own["tied_with_best"] else ""
    return list(filter(None, [place, "frontier" if own["frontier"] else ""]))


def _row(member: Experiment) -> LeaderboardRow:
    summary, trials = summary_of(member), member["progress"]["done"]
    usage = summary["usage"]
    # Reused replies are free, which says nothing about what the arm costs.
    cost_usd = usage["cost_usd"] if trials and is_metered(usage) and not usage.get("reused_calls") else None
    return {
        "experiment_id": member["experiment_id"],
        "name": member["name"],
        "arm": arm_of(member),
        "status": member["status"],
        "verdict": member["verdict"]["result"] if member["verdict"] else None,
        "scores": {
            name: {
                "value": stats["value"],
                "stderr": stats["stderr"],
                "ci95": stats["ci95"],
                "rank": None,
                "tied_with_best": None,
                "adjusted_p_value": None,
                "frontier": None,
                **Scale.of(stats).document(),
            }
            for name, stats in summary["stats"].items()
        },
        "trials": trials,
        "errors": summary["errors"],
        "cost_per_trial_usd": None if cost_usd is None else cost_usd / trials,
        "latency_p50_s": latency_s(summary, "p50"),
        "latency_p90_s": latency_s(summary, "p90"),
    }


def _place(arms: Sequence[LeaderboardRow], name: str, pairs_of: PairsOf) -> None:
    """Fill in the place of each arm that has a value for the score `name`."""
    scores = {row["experiment_id"]: row["scores"][name] for row in arms if name in row["scores"]}
    merits = {
        arm: Scale.of(own).sign * own["value"] for arm, own in scores.items() if own["value"] is not None
    }
    if not merits:
        return
    for arm, merit in merits.items():
        scores[arm]["rank"] = 1 + sum(exceeds(other, merit) for other in merits.values())

    best = next(arm for arm in merits if scores[arm]["rank"] == 1)
    scores[best]["tied_with_best"] = True
    paired = {arm: pairs_of(best, arm)[name] for arm in merits if arm != best}
    for arm, adjusted_p in _adjusted(paired).items():
        scores[arm]["adjusted_p_value"] = adjusted_p
        scores[arm]["tied_with_best"] = adjusted_p >= ALPHA or paired[arm].drop <= 0

    points = {
        row["experiment_id"]: (merits[row["experiment_id"]], cost_usd)
        for row in arms
        if row["experiment_id"] in merits and (cost_usd := row["cost_per_trial_usd"]) is not None
    }
    for arm, point in points.items():
        scores[arm]["frontier"] = not any(_beats(other, point) for other in points.values())


def _adjusted(paired: Mapping[str, Pairs]) -> dict[str, float]:
    """Test each arm against the best. The results chose the best, so the family is every pair of arms."""
    tested = {arm: p for arm, pairs in paired.items() if (p := measure(pairs)["p_value"]) is not None}
    return holm(tested, untested=len(paired) * (len(paired) + 1) // 2 - len(tested))


def _beats(one: tuple[float, float], other: tuple[float, float]) -> bool:
    """Say whether one merit and cost is better than another in either, and worse in neither."""
    (merit, cost_usd), (other_merit, other_cost_usd) = one, other
    worse = exceeds(other_merit, merit) or exceeds(cost_usd, other_cost_usd)
    return not worse and (exceeds(merit, other_merit) or exceeds(other_cost_usd, cost_usd))


def _in_order(arms: Sequence[LeaderboardRow], names: Sequence[str]) -> list[LeaderboardRow]:
    """Sort by each score's rank in turn, with the arms that have none last."""

    def ranks(row: LeaderboardRow) -> list[int]:
        last = len(arms) + 1
        return [(row["scores"][name]["rank"] or last) if name in row["scores"] else last for name in names]

    return sorted(arms, key=ranks)
