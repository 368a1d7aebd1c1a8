"""What two experiments' cases show, whatever the tolerance. One pass keeps only the ids of those that differ."""

import json
import math
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NotRequired, TypedDict, get_args

from evalfleet_core.analysis.causes import ErrorGroups
from evalfleet_core.analysis.scores import Scores, case_mean
from evalfleet_core.analysis.slices import Slices, labels
from evalfleet_core.gates.regression import Pairs, exceeds
from evalfleet_core.model.breakdown import Errors
from evalfleet_core.model.comparison import ROLES, CaseKind, Means, MovedSlice, Role
from evalfleet_core.model.results import Measurements
from evalfleet_core.model.scale import Scale

KINDS: tuple[CaseKind, ...] = get_args(CaseKind)
_SLICES_LISTED = 10
_CONTENT = ("input", "expected", "metadata")
"""What an agent or a scorer goes by. Tags only select and slice."""

_SliceSums = dict[str, tuple[int, float, float]]
"""A slice's paired cases and each side's total, by score."""


class CaseSide(NamedTuple):
    """One experiment's trials of a case, which are none if it lacks the case or stopped before it."""

    trials: list[Measurements]
    body: str | None
    """The case as JSON text, or None if it was not read."""

    def differs_from(self, other: "CaseSide") -> bool:
        """Say whether the case has changed: in its content, or in a file that one scorer read for it both times."""
        if is_changed(self.body, other.body):
            return True
        if not (own := _scorers_files(self.trials)):
            return False
        return any(own.get(file, digest) != digest for file, digest in _scorers_files(other.trials).items())


class CaseFindings(TypedDict):
    """What the cases of two experiments show, apart from the scores' `Pairs`."""

    paired: int
    unsampled: NotRequired[int]
    added_means: dict[str, float]
    ranked: dict[CaseKind, list[str]]
    """The id of every case that differs, those that moved most first."""
    slices: list[MovedSlice]
    errors: dict[Role, Errors]


def is_changed(before: str | None, after: str | None) -> bool:
    """Say whether two bodies are of different cases, by the parts that both have."""
    if not (before and after) or before == after:
        return False
    old, new = json.loads(before), json.loads(after)
    return any(old[part] != new[part] for part in _CONTENT if part in old and part in new)


def _scorers_files(trials: Sequence[Measurements]) -> dict[tuple[str, str], str]:
    read = [trial["scorer_files"] for trial in trials if "scorer_files" in trial]
    return {(scorer, path): own[scorer][path] for own in read for scorer in own for path in own[scorer]}


def compared_scales(baseline: Scores, candidate: Scores) -> dict[str, Scale]:
    """Return the scale of each score of the baseline. The candidate's holds for both, as the later word."""
    return {name: candidate.get(name, spec).scale for name, spec in baseline.items()}


def moved_scores(
    baseline: Sequence[Measurements], candidate: Sequence[Measurements], scales: Mapping[str, Scale]
) -> dict[str, Means]:
    """Return a case's mean on each side, for the scores in which it changed."""
    moved = {}
    for name, scale in scales.items():
        before, after = (case_mean(trials, name, scale)[0] for trials in (baseline, candidate))
        if Pairs(scale).add(before, after):
            moved[name] = Means(baseline=before, candidate=after)
    return moved


class FindingsBuilder:
    """A comparison's findings in the making."""

    def __init__(self, baseline: Scores, candidate: Scores) -> None:
        self.scores = {name: Pairs(scale) for name, scale in compared_scales(baseline, candidate).items()}
        self._kept = candidate.keys()
        self._added = {name: [0.0, 0] for name in baseline if name in candidate}
        self._cases = {name: _Ranking() for name in KINDS}
        self._paired = self._unsampled = 0
        self._slices: Slices[_SliceSums] = Slices(dict)
        self._errors = {role: ErrorGroups() for role in ROLES}

    def add(self, case_id: str, baseline: CaseSide, candidate: CaseSide) -> None:
        for role, side in zip(ROLES, (baseline, candidate), strict=True):
            for measurements in side.trials:
                self._errors[role].add(case_id, measurements)
        if not (candidate.trials or candidate.body):
            self._cases["missing"].add(case_id)
        elif not baseline.trials:
            self._cases["added"].add(case_id)
            for name, sums in self._added.items():
                if (mean := case_mean(candidate.trials, name, self.scores[name].scale)[0]) is not None:
                    sums[:] = sums[0] + mean, sums[1] + 1
        elif baseline.differs_from(candidate):
            self._cases["changed"].add(case_id)
        elif not candidate.trials:
            self._unsampled += 1
        else:
            self._pair(case_id, baseline, candidate)

    def _pair(self, case_id: str, baseline: CaseSide, candidate: CaseSide) -> None:
        self._paired += 1
        moves: dict[str, tuple[float, float]] = {}
        worst = best = 0.0
        for name, pairs in self.scores.items():
            before, before_count = case_mean(baseline.trials, name, pairs.scale)
            after, after_count = case_mean(candidate.trials if name in self._kept else (), name, pairs.scale)
            gain = pairs.add(before, after, before_count == after_count == 1)
            if before is not None and after is not None:
                moves[name] = before, after
                if gain:
                    gain /= pairs.scale.unit
                    worst, best = min(worst, gain), max(best, gain)
        if worst:
            self._cases["regressed"].add(case_id, -worst)
        if best:
            self._cases["improved"].add(case_id, best)
        if candidate.body:
            for totals in self._slices.of(labels(json.loads(candidate.body))):
                for name, (before, after) in moves.items():
                    count, before_total, after_total = totals.get(name, (0, 0, 0))
                    totals[name] = count + 1, before_total + before, after_total + after

    def document(self) -> CaseFindings:
        return {
            "paired": self._paired,
            "unsampled": self._unsampled,
            "added_means": {
                name: total / cases
                for name, (total, cases) in self._added.items()
                if cases and math.isfinite(total)
            },
            "ranked": {kind: own.ranked() for kind, own in self._cases.items()},
            "slices": _moved_most(self._slices, self.scores),
            "errors": {side: groups.document() for side, groups in self._errors.items()},
        }


class _Ranking:
    """Case ids with their weights, in little memory."""

    def __init__(self) -> None:
        self._ids: list[str] = []
        self._weights = array("d")

    def add(self, case_id: str, weight: float = 0) -> None:
        self._ids.append(case_id)
        self._weights.append(round(weight, 9))

    def ranked(self) -> list[str]:
        """Return the ids with the heaviest first, and equals in their own order."""
        places = sorted(range(len(self._ids)), key=self._weights.__getitem__, reverse=True)
        return [self._ids[place] for place in places]


def _moved_most(slices: Slices[_SliceSums], scores: Mapping[str, Pairs]) -> list[MovedSlice]:
    """Rank the slices by change times the root of size, so that a few noisy cases do not lead."""
    rows: list[MovedSlice] = [
        {
            "key": key,
            "value": value,
            "score": name,
            "pairs": count,
            "baseline": before / count,
            "candidate": after / count,
            "delta": (after - before) / count,
        }
        for key, values in slices.kept().items()
        for value, totals in values.items()
        for name, (count, before, after) in totals.items()
        if 1 < count < scores[name].count
        and math.isfinite(after - before)
        and exceeds(abs(after - before) / count, 0)
    ]

    def rank(row: MovedSlice) -> tuple[float, float]:
        scale = scores[row["score"]].scale
        gain = scale.sign * row["delta"] / scale.unit
        return -abs(gain) * math.sqrt(row["pairs"]), gain

    rows.sort(key=rank)
    return rows[:_SLICES_LISTED]
