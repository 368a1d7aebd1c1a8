"""The client of the registry's routes for breakdowns and comparisons."""

from typing import TYPE_CHECKING, cast
from urllib.parse import quote

from evalfleet_core.model.breakdown import Breakdown
from evalfleet_core.model.comparison import CaseComparison, Comparison
from evalfleet_core.model.experiments import Gates

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

PREVIOUS = "previous"
_TIMEOUT_S = 600.0
"""A breakdown, and the first comparison of a pair, may have to read every result."""


def fetch_breakdown(registry: "Registry", experiment_id: str, by: str | None = None) -> Breakdown:
    """Return an experiment's breakdown. With `by`, it has only that key's slices."""
    path = f"experiments/{quote(experiment_id, safe='')}/breakdown"
    return cast(Breakdown, registry.call("GET", path, None, _TIMEOUT_S, by=by))


def fetch_comparison(
    registry: "Registry", baseline: str, candidate: str, gates: Gates, max_errors: str
) -> Comparison:
    """Compare under the `tolerance` and `per_case` of `gates`."""
    terms = {"tolerance": gates.get("tolerance", 0), "per_case": gates.get("per_case", False)}
    query = {"baseline": baseline, "candidate": candidate, "max_errors": max_errors, **terms}
    return cast(Comparison, registry.call("GET", "compare", None, _TIMEOUT_S, **query))


def fetch_case(
    registry: "Registry", baseline: str, candidate: str, case_id: str, trial: int | None = None
) -> CaseComparison:
    query = {"baseline": baseline, "candidate": candidate, "case_id": case_id, "trial": trial}
    return cast(CaseComparison, registry.call("GET", "compare/case", None, _TIMEOUT_S, **query))
