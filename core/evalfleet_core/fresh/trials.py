"""Asking for fresh trials, and the exact test of whether one side's are worse than the other's."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from evalfleet_core.analysis.scores import counted
from evalfleet_core.fresh.model import FreshCase, Side
from evalfleet_core.gates.regression import exceeds
from evalfleet_core.model.results import Measurements
from evalfleet_core.model.scale import Scale


class Change(NamedTuple):
    """A file, or a key of the config, that differs between the baseline and the candidate."""

    is_file: bool
    path: tuple[str, ...]
    """A file's has one part."""

    @property
    def name(self) -> str:
        return ".".join(self.path)


class Batch(NamedTuple):
    """Trials to run on one side. Equal batches are one draw, so `step` tells a second draw from the first."""

    step: str
    side: Side
    case_ids: tuple[str, ...]
    trials: int
    swapped: tuple[Change, ...] = ()

    @property
    def size(self) -> int:
        return len(self.case_ids) * self.trials


Drawn = Mapping[str, Sequence[Measurements]]
"""A batch's trials, by case id."""
Draw = Callable[[Sequence[Batch]], Sequence[Drawn]]
"""Gives the trials of batches that may run at once.

The registry's raises while they have yet to run, and calls the whole procedure again once they have. So a procedure
keeps no state of its own, and must ask for the same batches whenever it has had the same answers.
"""


class CannotRun(Exception):
    """A batch cannot be run. The message says why, as a sentence."""


class DoesNotLoad(CannotRun):
    """A batch's code is at fault, so another batch may still run."""


class Fall(NamedTuple):
    """A case that is worse in one score than in the baseline. Its values are gains: higher is always better."""

    case_id: str
    score: str
    scale: Scale
    before: float
    after: float
    stored: Sequence[float] = ()
    """Every stored trial of it: the candidate's, the baseline's and the anchor's."""
    varied: bool = False
    """Whether stored trials on the baseline's own code and config differ."""

    @property
    def size(self) -> float:
        return (self.before - self.after) / self.scale.unit

    def values(self, drawn: Drawn) -> list[float]:
        return gains(drawn.get(self.case_id, ()), self.score, self.scale)

    def listed(self, baseline: Sequence[float], candidate: Sequence[float], confirmed: bool) -> FreshCase:
        before, after = (self.scale.sign * mean(own) + 0.0 if own else None for own in (baseline, candidate))
        return {
            "case_id": self.case_id,
            "score": self.score,
            "baseline": before,
            "candidate": after,
            "trials": len(baseline) + len(candidate),
            "confirmed": confirmed,
        }


def falls_of(
    case_id: str,
    scales: Mapping[str, Scale],
    baseline: Sequence[Measurements],
    candidate: Sequence[Measurements],
    same_code: Sequence[Measurements] = (),
    other_code: Sequence[Measurements] = (),
) -> list[Fall]:
    """Return the case's falls. The last two are its trials in the anchor, on the baseline's code and on any other."""
    found = []
    for name, scale in scales.items():
        before, after, same, other = (
            gains(trials, name, scale) for trials in (baseline, candidate, same_code, other_code)
        )
        if before and after and exceeds(mean(before), mean(after)):
            stored = [*before, *after, *same, *other]
            found.append(Fall(case_id, name, scale, mean(before), mean(after), stored, varies(before + same)))
    return found


def worst_first(falls: Iterable[Fall]) -> list[Fall]:
    """Rank by size, and equals by how well the case has done so far."""
    return sorted(falls, key=lambda fall: (-round(fall.size, 9), fall.before - mean(fall.stored)))


def gains(trials: Iterable[Measurements], name: str, scale: Scale) -> list[float]:
    return [scale.sign * value for trial in trials if (value := counted(trial, name, scale)) is not None]


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def varies(values: Sequence[float]) -> bool:
    return bool(values) and exceeds(max(values), min(values))


def on_both_sides(draw: Draw, step: str, case_ids: Iterable[str], trials: int) -> tuple[Drawn, Drawn]:
    """Return the baseline's trials and the candidate's."""
    ids = tuple(case_ids)
    before, after = draw([Batch(step, "baseline", ids, trials), Batch(step, "candidate", ids, trials)])
    # A package that an agent imports only when it is called is missed here, and not as the eval loads.
    if error := new_error(before, after):
        raise CannotRun(f"The baseline's code now fails in every trial: {error}")
    return before, after


def new_error(drawn: Drawn, known: Drawn) -> str | None:
    """Return an error of `drawn`, if all its trials have one, and of a kind that `known` does not have."""
    own, theirs = ([trial for trials in side.values() for trial in trials] for side in (drawn, known))
    kinds = {None, *map(_error_kind, theirs)}
    return own[0].get("error") if own and kinds.isdisjoint(map(_error_kind, own)) else None


def _error_kind(trial: Measurements) -> tuple[str, str] | None:
    outcome = trial["outcome"]
    return None if outcome == "ok" else (outcome, (trial.get("error") or "").partition(":")[0])


class Split(NamedTuple):
    """One case's fresh trials: how many each side has, and how many of those are among the worse."""

    baseline: int
    candidate: int
    baseline_worse: int
    candidate_worse: int

    @classmethod
    def of(cls, baseline: Sequence[float], candidate: Sequence[float]) -> "Split":
        """Cut the values as near to their middle as ties allow. The cut does not depend on which side gave which."""
        pooled = sorted([*baseline, *candidate])
        places = [at for at in range(1, len(pooled)) if exceeds(pooled[at], pooled[at - 1])]
        cut = pooled[min(places, key=lambda at: abs(2 * at - len(pooled)))] if places else -math.inf
        worse = (sum(value < cut for value in side) for side in (baseline, candidate))
        return cls(len(baseline), len(candidate), *worse)

    @property
    def gap(self) -> float:
        """How much more often the candidate is among the worse, up to 1."""
        if not (self.baseline and self.candidate):
            return 0.0
        return self.candidate_worse / self.candidate - self.baseline_worse / self.baseline


def chance_of(splits: Sequence[Split]) -> float:
    """Return the chance that the candidate has this many of the worse trials, if both sides are alike.

    It is Fisher's exact test, one-sided, with each case as a stratum.
    """
    totals = [1.0]
    for baseline, candidate, baseline_worse, candidate_worse in splits:
        worse = baseline_worse + candidate_worse
        ways = math.comb(baseline + candidate, worse)
        grown = [0.0] * (len(totals) + worse)
        for own in range(worse + 1):
            if chance := math.comb(candidate, own) * math.comb(baseline, worse - own) / ways:
                for so_far, earlier in enumerate(totals):
                    grown[so_far + own] += earlier * chance
        totals = grown
    return min(1.0, sum(totals[sum(split.candidate_worse for split in splits) :]))


def trials_to_show(alpha: float) -> int:
    """Return how many trials a side it takes for one wholly broken case to have a chance below `alpha`."""
    trials = 1
    while 1 / math.comb(2 * trials, trials) >= alpha:
        trials += 1
    return trials
