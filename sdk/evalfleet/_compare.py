"""`evalfleet.compare`, and the client of the registry's comparing routes."""

import math
from contextlib import closing
from typing import TYPE_CHECKING, Any

from evalfleet._checks import quote
from evalfleet._direct.link import Link
from evalfleet._limits import allowed_errors
from evalfleet._report import Report
from evalfleet._settings import Settings
from evalfleet.errors import InputError

if TYPE_CHECKING:
    from evalfleet._client import Registry

PREVIOUS = "previous"
_TIMEOUT_S = 600.0
"""The first comparison of a pair reads every result of both."""


def compare(
    baseline: Report | str,
    candidate: Report | str,
    tolerance: float = 0,
    *,
    per_case: bool = False,
    max_errors: int | str = 0,
) -> dict[str, Any]:
    """The document that `evalfleet compare --json` prints. Its `verdict` is `pass`, `regression` or `error`.

    Args:
        baseline: A report, an experiment's id, a unique prefix of one, `latest`, or `previous`.
        candidate: The same, apart from `previous`.
        tolerance: The drop in a score's mean that is accepted.
        per_case: Also fail if any one case fell by more than the tolerance.
        max_errors: How many of the candidate's trials may have an error: a count, or a share such as "1%".
    """
    references = _reference(baseline), _reference(candidate)
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be a number, 0 or more, not {quote(tolerance)}.")
    allowed_errors(str(max_errors), total=0)
    with closing(Link(Settings.from_env(), patience_s=3)) as link:
        return fetch(link.registry, *references, tolerance, per_case, str(max_errors))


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


def _reference(experiment: object) -> str:
    reference = getattr(experiment, "experiment_id", experiment)
    if not isinstance(reference, str):
        raise InputError(f"compare takes reports or experiment ids, not {quote(experiment)}.")
    return reference
