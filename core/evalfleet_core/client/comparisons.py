"""The client of the registry's routes for breakdowns, baselines, comparisons and leaderboards."""

from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote

from evalfleet_core.base.errors import RegistryError
from evalfleet_core.model.baselines import Baseline, BaselineRequest
from evalfleet_core.model.breakdown import Breakdown
from evalfleet_core.model.comparison import CaseComparison, GatedComparison
from evalfleet_core.model.experiments import Experiment, Gates
from evalfleet_core.model.selection import Trouble
from evalfleet_core.suites.leaderboard import LeaderboardRow

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_TIMEOUT_S = 600.0
"""A breakdown, and the first comparison of a pair, may have to read every result."""


def fetch_breakdown(registry: "Registry", experiment_id: str, by: str | None = None) -> Breakdown:
    """Return an experiment's breakdown. With `by`, it has only that key's slices."""
    return cast(Breakdown, registry.call("GET", _under(experiment_id, "breakdown"), None, _TIMEOUT_S, by=by))


def fetch_comparison(
    registry: "Registry", baseline: str, candidate: str, gates: Gates, max_errors: str
) -> GatedComparison:
    """Compare under these gates, whichever the candidate pinned."""
    bounds = {
        "min_score": [f"{name}={bound!r}" for name, bound in gates.get("min_scores", {}).items()],
        "max_score": [f"{name}={bound!r}" for name, bound in gates.get("max_scores", {}).items()],
    }
    terms = {
        key: gates.get(key) for key in ("tolerance", "per_case", "max_total_cost_usd", "max_p90_latency_s")
    }
    query: dict[str, Any] = {
        "baseline": baseline,
        "candidate": candidate,
        "max_errors": max_errors,
        **terms,
        **bounds,
    }
    return cast(GatedComparison, registry.call("GET", "compare", None, _TIMEOUT_S, **query))


def fetch_own_comparison(registry: "Registry", experiment_id: str) -> GatedComparison | None:
    """Return the comparison behind an experiment's stored verdict, or None if its baseline has been deleted."""
    try:
        found = registry.call("GET", _under(experiment_id, "comparison"), None, _TIMEOUT_S)
    except RegistryError as error:
        if error.code == "baseline_deleted":
            return None
        raise
    return cast(GatedComparison, found)


def fetch_leaderboard(registry: "Registry", suite_id: str) -> list[LeaderboardRow]:
    path = f"suites/{quote(suite_id, safe='')}/leaderboard"
    return cast(list[LeaderboardRow], registry.call("GET", path, None, _TIMEOUT_S)["leaderboard"])


def find_baseline(registry: "Registry", request: BaselineRequest) -> Baseline:
    return cast(Baseline, registry.call("POST", "baseline", request, _TIMEOUT_S))


def fetch_troubled(registry: "Registry", experiment_id: str, trouble: Trouble) -> list[str]:
    """Name the cases that failed in an experiment, or that regressed in it."""
    found = registry.call("GET", _under(experiment_id, "troubled"), None, _TIMEOUT_S, trouble=trouble)
    return cast(list[str], found)


def accept(registry: "Registry", experiment_id: str) -> Experiment:
    return cast(Experiment, registry.call("POST", _under(experiment_id, "accept"), None, _TIMEOUT_S))


def fetch_case(
    registry: "Registry", baseline: str, candidate: str, case_id: str, trial: int | None = None
) -> CaseComparison:
    query: dict[str, Any] = {"baseline": baseline, "candidate": candidate, "case_id": case_id, "trial": trial}
    return cast(CaseComparison, registry.call("GET", "compare/case", None, _TIMEOUT_S, **query))


def _under(experiment_id: str, path: str) -> str:
    return f"experiments/{quote(experiment_id, safe='')}/{path}"
