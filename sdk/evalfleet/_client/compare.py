"""`evalfleet.compare`, which compares two experiments from Python."""

import math
from contextlib import closing
from typing import TYPE_CHECKING

from evalfleet._client.link import Link
from evalfleet._client.report import Report
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import Settings

if TYPE_CHECKING:
    from evalfleet_core.model.comparison import Comparison
    from evalfleet_core.model.experiments import Gates


def compare(
    baseline: Report | str,
    candidate: Report | str,
    tolerance: float = 0,
    *,
    per_case: bool = False,
    max_errors: int | str = 0,
) -> "Comparison":
    """Return what `evalfleet compare --json` prints. Its `verdict` is `pass`, `regression` or `error`.

    Args:
        baseline: A report, an experiment's id, a unique prefix of one, `latest`, or `previous`.
        candidate: The same, apart from `previous`.
        tolerance: The drop in a score's mean that is accepted.
        per_case: Also fail if any one case fell by more than the tolerance.
        max_errors: How many of the candidate's trials may have an error: a count, or a share such as "1%".
    """
    from evalfleet_core.client.comparisons import fetch_comparison
    from evalfleet_core.gates.thresholds import allowed_errors

    references = _reference(baseline), _reference(candidate)
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be a number, 0 or more, not {quote(tolerance)}.")
    allowed_errors(str(max_errors), total=0)
    gates: Gates = {"tolerance": tolerance, "per_case": per_case}
    with closing(Link(Settings.from_env(), patience_s=3)) as link:
        return fetch_comparison(link.registry, *references, gates, str(max_errors))


def _reference(experiment: object) -> str:
    reference = getattr(experiment, "experiment_id", experiment)
    if not isinstance(reference, str):
        raise InputError(f"compare takes reports or experiment ids, not {quote(experiment)}.")
    return reference
