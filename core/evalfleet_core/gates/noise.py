"""The noise floor: whether a case that fell tonight has come and gone before, on nights that passed."""

from collections.abc import Mapping, Sequence

from evalfleet_core.analysis.scores import case_mean, counted
from evalfleet_core.gates.regression import exceeds
from evalfleet_core.model.comparison import CaseHistory
from evalfleet_core.model.results import Measurements
from evalfleet_core.model.scale import Scale

EARLIER_RUNS = 10

Runs = Sequence[Sequence[Measurements]]
"""A case's trials in each earlier run, oldest first."""


def history(tonight: Sequence[Measurements], fallen: Mapping[str, tuple[Scale, Runs]]) -> CaseHistory | None:
    """Mark a regressed case, given the earlier runs of each score in which it fell.

    It is flaky only if it is so in all of those scores. One earlier trial can show neither.
    """
    marks = {_in_score(tonight, name, scale, runs) for name, (scale, runs) in fallen.items()}
    return "newly_broken" if "newly_broken" in marks else "flaky" if marks == {"flaky"} else None


def _in_score(tonight: Sequence[Measurements], name: str, scale: Scale, runs: Runs) -> CaseHistory | None:
    """A case is flaky if it has fallen as low as tonight and come back, which one that was once mended has not."""
    merit = scale.sign * (case_mean(tonight, name, scale)[0] or 0)
    better = [
        [
            exceeds(scale.sign * value, merit)
            for trial in run
            if (value := counted(trial, name, scale)) is not None
        ]
        for run in runs
    ]
    if sum(map(len, better)) < 2:
        return None
    good = [index for index, run in enumerate(better) if any(run)]
    between = better[good[0] : good[-1] + 1] if good else ()
    return "newly_broken" if all(map(all, between)) else "flaky"
