"""An experiment's scores, and what one trial or one case counts as in each."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evalfleet_core.model.results import Measurements
from evalfleet_core.model.scale import USUAL_SCALE, Scale


class ScoreSpec(NamedTuple):
    """Which scorer gives a score, and on what scale. An outside harness need not name a version."""

    scorer: str
    scale: Scale = USUAL_SCALE
    digest: str | None = None
    version: int | None = None

    def is_like(self, other: "ScoreSpec") -> bool:
        """Say whether the two give values that can be compared, as far as is known."""
        return None in (self.digest, other.digest) or self.digest == other.digest


Scores = Mapping[str, ScoreSpec]
"""Every score of an experiment, by name."""


def counted(measurements: Measurements, name: str, scale: Scale) -> float | None:
    """Return what a trial adds to the headline of the score `name`, or None if it is left out.

    A trial that the agent failed counts as the worst value unless it has one, even if its scorer failed too:
    otherwise failing would improve the headline. Left out are abstentions, scorer errors, lost trials, and
    failed ones where the scale has no worst value.
    """
    outcome = measurements["outcome"]
    if outcome == "lost":
        return None
    value = measurements["scores"].get(name)
    return scale.worst if value is None and outcome != "ok" else value


def is_failing(measurements: Measurements, scores: Scores) -> bool:
    """Say whether a trial has an error, or a score short of its scale's best."""
    if measurements["outcome"] != "ok" or measurements["scorer_errors"]:
        return True
    given = measurements["scores"]
    return any(
        (value := given.get(name)) is not None and spec.scale.falls_short(value)
        for name, spec in scores.items()
    )


def case_mean(trials: Sequence[Measurements], name: str, scale: Scale) -> tuple[float | None, int]:
    """Return a case's mean, and how many trials it counts."""
    values = [value for measurements in trials if (value := counted(measurements, name, scale)) is not None]
    return (sum(values) / len(values) if values else None), len(values)
