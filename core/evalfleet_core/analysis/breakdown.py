"""Where an experiment's errors, flaky cases and low scores lie, from the pass that makes its summary."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

from evalfleet_core.analysis.causes import ErrorGroups
from evalfleet_core.analysis.scores import Scores
from evalfleet_core.analysis.slices import Label, Slices
from evalfleet_core.analysis.summary import CaseMeans, Summarizer
from evalfleet_core.model.breakdown import Bin, Breakdown, FlakyCase, Passes, Slice, SliceScore
from evalfleet_core.model.results import Measurements
from evalfleet_core.model.summary import Summary

MAX_FLAKY_LISTED = 100
_MAX_BINS = 24
_SMALLEST_BINNED = 1e-9
_STEPS = ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 2, 5), (1,))


class Figures(NamedTuple):
    """The two documents that one pass over an experiment's results gives."""

    summary: Summary
    breakdown: Breakdown


class FiguresBuilder:
    """A summary and a breakdown in the making, in bounded memory.

    `by` slices by that key alone, under wider limits.
    """

    def __init__(self, scores: Scores, by: str | None = None) -> None:
        self._summarizer, self._errors = Summarizer(scores), ErrorGroups()
        self._slices = Slices(lambda: _SliceMeans(len(scores)), by)
        self._flaky: list[FlakyCase] = []
        self._flaky_count = 0

    def add(
        self, rows: Iterable[tuple[str, Measurements]], labels_of: Callable[[str], Iterable[Label]]
    ) -> None:
        """Add whole cases. `labels_of` is asked once for each, in order."""
        summarizer = self._summarizer
        for case_id, trials in groupby(rows, itemgetter(0)):
            seen = 0
            for _, measurements in trials:
                seen += 1
                if summarizer.add(measurements):
                    self._errors.add(case_id, measurements)
            if seen > 1 and (mixed := [own for own in summarizer.scores if 0 < own.passes < own.trials]):
                self._flaky_count += 1
                if len(self._flaky) < MAX_FLAKY_LISTED:
                    counts = {own.name: Passes(passed=own.passes, trials=own.trials) for own in mixed}
                    self._flaky.append({"case_id": case_id, "scores": counts})
            means = summarizer.end_case()
            if labels := labels_of(case_id):
                for one in self._slices.of(labels):
                    one.add(means)

    def figures(self) -> Figures:
        """Return the figures of the cases so far."""
        summarizer = self._summarizer
        by_score = {
            score.name: sum(cases for (tried, passes), cases in score.shapes.items() if 0 < passes < tried)
            for score in summarizer.scores
        }
        breakdown: Breakdown = {
            "errors": self._errors.document(),
            "flaky": {"count": self._flaky_count, "by_score": by_score, "cases": self._flaky},
            "histograms": {name: histogram(counts) for name, counts in summarizer.usage.counts().items()},
            "slices": {
                key: [
                    values[value].document(value, summarizer) for value in sorted(values, key=_reading_order)
                ]
                for key, values in self._slices.kept().items()
            },
            "unsliced": self._slices.left_out(),
        }
        return Figures(summarizer.summary(), breakdown)


def histogram(counts: Mapping[float, int]) -> list[Bin]:
    """Return adjacent bins with round edges that grow geometrically. Zero has a bin of its own."""
    values = [value for value in counts if value >= _SMALLEST_BINNED]
    zeros = sum(count for value, count in counts.items() if value < _SMALLEST_BINNED)
    bins: list[Bin] = [{"low": 0, "high": 0, "count": zeros}] if zeros else []
    if not values:
        return bins
    low, high = min(values), max(values)
    decades = range(math.floor(math.log10(low)) - 1, math.floor(math.log10(high)) + 2)
    for steps in _STEPS:
        edges = [float(f"{step}e{decade}") for decade in decades for step in steps]
        edges = edges[bisect_right(edges, low) - 1 : bisect_right(edges, high) + 1]
        if len(edges) <= _MAX_BINS:
            break
    totals = [0] * (len(edges) - 1)
    for value in values:
        totals[bisect_right(edges, value) - 1] += counts[value]
    return bins + [
        {"low": start, "high": stop, "count": total}
        for (start, stop), total in zip(pairwise(edges), totals, strict=True)
    ]


class _SliceMeans:
    """One slice in the making."""

    __slots__ = ("_cases", "_scores")

    def __init__(self, scores: int) -> None:
        self._cases = 0
        self._scores = [CaseMeans() for _ in range(scores)]

    def add(self, means: list[float | None]) -> None:
        self._cases += 1
        for index, mean in enumerate(means):
            if mean is not None:
                self._scores[index].add(mean)

    def document(self, value: str, summarizer: Summarizer) -> Slice:
        scores = {
            score.name: SliceScore(**means.estimate(score.scale, score.in_range), cases=means.cases)
            for score, means in zip(summarizer.scores, self._scores, strict=True)
        }
        return {"value": value, "cases": self._cases, "scores": scores}


def _reading_order(value: str) -> tuple[float, str]:
    """Sort numbers by size, and then text."""
    try:
        number = float(value)
    except ValueError:
        number = math.inf
    return number if math.isfinite(number) else math.inf, value
