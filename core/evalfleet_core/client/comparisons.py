"""The client of the registry's comparing routes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

PREVIOUS = "previous"
_TIMEOUT_S = 600.0
"""The first comparison of a pair reads every result of both."""


def fetch(
    registry: "Registry", baseline: str, candidate: str, tolerance: float, per_case: bool, max_errors: str
) -> dict[str, Any]:
    gate = {"tolerance": tolerance, "per_case": per_case, "max_errors": max_errors}
    found: dict[str, Any] = registry.call(
        "GET", "compare", None, _TIMEOUT_S, baseline=baseline, candidate=candidate, **gate
    )
    return found


def fetch_case(
    registry: "Registry", baseline: str, candidate: str, case_id: str, trial: int | None = None
) -> dict[str, Any]:
    found: dict[str, Any] = registry.call(
        "GET", "compare/case", baseline=baseline, candidate=candidate, case_id=case_id, trial=trial
    )
    return found
