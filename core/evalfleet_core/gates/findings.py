"""What two experiments' cases show, whatever the tolerance. One pass keeps only the ids of those that differ."""

import json
import math
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict, get_args

from evalfleet_core.analysis.causes import ErrorGroups
from evalfleet_core.analysis.slices import Slices, labels
from evalfleet_core.analysis.summary import counted
from evalfleet_core.gates.regression import Pairs, exceeds
from evalfleet_core.model.breakdown import Errors
from evalfleet_core.model.comparison import ROLES, CaseKind, Means, MovedSlice, Role
from evalfleet_core.model.results import Measurements

KINDS: tuple[CaseKind, ...] = get_args(CaseKind)
_SLICES_LISTED = 10

_SliceSums = dict[str, tuple[int, float, float]]
"""A slice's paired cases and each side's total, by score."""


class CaseSide(NamedTuple):
    """One experiment's trials of a case, which are none if it lacks the case."""

    trials: list[Measurements]
    body: str | None
    """The case as JSON text, or None if it was not read."""


class CaseFindings(TypedDict):
    """What the cases of two experiments show, apart from the scores' `Pairs`."""

    paired: int
    ranked: dict[CaseKind, list[str]]
    """The id of every case that differs, those that moved most first."""
    slices: list[MovedSlice]
    errors: dict[Role, Errors]


def case_mean(
    trials: Sequence[Measurements], name: str, owners: Mapping[str, str]
) -> tuple[float | None, int]:
    """Return a case's mean and its count of trials. A score that the experiment lacks has no mean."""
    if name not in owners:
        return None, 0
    values = [value for measurements in trials if (value := counted(measurements, name)) is not None]
    return (sum(values) / len(values) if values else None), len(values)


def moved_scores(
    baseline: Sequence[Measurements],
    baseline_owners: Mapping[str, str],
    candidate: Sequence[Measurements],
    candidate_owners: Mapping[str, str],
) -> dict[str, Means]:
    """Return a case's mean on each side, for the scores in which it changed."""
    moved = {}
    for name in baseline_owners:
        before = case_mean(baseline, name, baseline_owners)[0]
        after = case_mean(candidate, name, candidate_owners)[0]
        if before is not None and after is not None and Pairs().add(before, after):
            moved[name] = Means(baseline=before, candidate=after)
    return moved


class FindingsBuilder:
    """A comparison's findings in the making. Each side's `owners` gives the scorer of its every score."""

    def __init__(self, baseline_owners: Mapping[str, str], candidate_owners: Mapping[str, str]) -> None:
        self._owners = baseline_owners, candidate_owners
        self.scores = {name: Pairs() for name in baseline_owners}
        self._cases = {name: _Ranking() for name in KINDS}
        self._paired = 0
        self._slices: Slices[_SliceSums] = Slices(dict)
        self._errors = {role: ErrorGroups() for role in ROLES}

    def add(self, case_id: str, baseline: CaseSide, candidate: CaseSide) -> None:
        moves: dict[str, tuple[float, float]] = {}
        worst = best = 0.0
        for name, pairs in self.scores.items():
            before, before_count = case_mean(baseline.trials, name, self._owners[0])
            after, after_count = case_mean(candidate.trials, name, self._owners[1])
            change = pairs.add(before, after, before_count == after_count == 1)
            if before is not None and after is not None:
                moves[name] = before, after
                if change:
                    worst, best = min(worst, change), max(best, change)
        for role, side in zip(ROLES, (baseline, candidate), strict=True):
            for measurements in side.trials:
                self._errors[role].add(case_id, measurements)
        if not (baseline.trials and candidate.trials):
            self._cases["missing" if baseline.trials else "added"].add(case_id)
            return
        self._paired += 1
        if worst:
            self._cases["regressed"].add(case_id, -worst)
        if best:
            self._cases["improved"].add(case_id, best)
        if baseline.body and candidate.body:
            body = json.loads(candidate.body)
            if baseline.body != candidate.body and json.loads(baseline.body) != body:
                self._cases["changed"].add(case_id)
            for totals in self._slices.of(labels(body)):
                for name, (before, after) in moves.items():
                    count, before_total, after_total = totals.get(name, (0, 0, 0))
                    totals[name] = count + 1, before_total + before, after_total + after

    def document(self) -> CaseFindings:
        return {
            "paired": self._paired,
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
    rows.sort(key=lambda row: (-abs(row["delta"]) * math.sqrt(row["pairs"]), row["delta"]))
    return rows[:_SLICES_LISTED]
