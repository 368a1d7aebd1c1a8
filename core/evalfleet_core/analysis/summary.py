"""An experiment's summary, as pure functions of its results' measurements."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from operator import itemgetter
from typing import cast

from evalfleet_core.analysis.blocks import GuardSummarizer
from evalfleet_core.analysis.scores import Scores, ScoreSpec, counted
from evalfleet_core.analysis.usage import UsageSummarizer
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.results import Measurements
from evalfleet_core.model.scale import Scale
from evalfleet_core.model.summary import Estimate, ScoreMean, ScoreStats, Summary

_Z = 1.959963984540054
"""The normal quantile of a two-sided 95% interval."""
_ONLY_OURS = (
    "task_metrics",
    "task_metrics_error",
    "scorer_usage",
    "role_usage",
    "failed_teardowns",
    "superseded_usage",
    "packages",
    "retries",
    "scorer_retries",
    "provider",
    "guard",
    "cut_traces",
    "stopped_early",
)


def summarize(rows: Iterable[tuple[str, Measurements]], scores: Scores) -> Summary:
    """Summarize rows of case id and measurements, in one pass and flat memory.

    A case's trials must be adjacent.
    """
    summarizer = Summarizer(scores)
    for _, trials in groupby(rows, itemgetter(0)):
        for _, measurements in trials:
            summarizer.add(measurements)
        summarizer.end_case()
    return summarizer.summary()


def summary_of(experiment: Experiment) -> Summary:
    """Return the experiment's summary, or that of no results if it was fetched without one."""
    summary = experiment["summary"] or summarize((), {})
    if experiment["plan"] is not None:
        return summary
    # An outside harness's results give none of these, so whatever stands under their names is its own.
    return cast(Summary, {key: value for key, value in summary.items() if key not in _ONLY_OURS})


class Summarizer:
    """A summary in the making. Add a case's trials, then end the case."""

    def __init__(self, scores: Scores) -> None:
        self.scores = [_ScoreSummarizer(name, spec) for name, spec in scores.items()]
        self.usage = UsageSummarizer()
        self._guard = GuardSummarizer()
        self._outcomes: dict[str, int] = defaultdict(int)
        self._packages: Counter[str] = Counter()
        self._errors = self._cut_traces = self._failed_teardowns = 0

    def add(self, measurements: Measurements) -> bool:
        """Count a trial, and return whether it is an error, by its outcome or by a scorer's."""
        for score in self.scores:
            score.add(measurements)
        self._outcomes[measurements["outcome"]] += 1
        self.usage.add(measurements)
        self._guard.add(measurements)
        if digest := measurements.get("packages"):
            self._packages[digest] += 1
        self._cut_traces += measurements.get("trace_cut", False)
        self._failed_teardowns += "teardown_error" in measurements
        if measurements["outcome"] == "ok" and not measurements["scorer_errors"]:
            return False
        self._errors += 1
        return True

    def end_case(self) -> list[float | None]:
        """Return the case's mean for each score."""
        return [score.end_case() for score in self.scores]

    def summary(self) -> Summary:
        own = {
            "outcomes": dict(sorted(self._outcomes.items(), key=lambda item: (item[0] != "ok", item[0]))),
            "errors": self._errors,
            "scores": {score.name: score.mean() for score in self.scores if score.scored},
            "stats": {score.name: score.stats() for score in self.scores},
        }
        if self._failed_teardowns:
            own["failed_teardowns"] = self._failed_teardowns
        if self._cut_traces:
            own["cut_traces"] = self._cut_traces
        if used := sorted(self._packages.items(), key=lambda item: (-item[1], item[0])):
            own["packages"] = [
                {"digest": digest, "trials": trials, "differing": {}} for digest, trials in used
            ]
        found = self._guard.summary()
        return cast(Summary, {**own, **self.usage.summary(), **({"guard": found} if found else {})})


class CaseMeans:
    """The mean over cases, and its spread by Welford's method."""

    __slots__ = ("_running_mean", "_squares", "_total", "cases")

    def __init__(self) -> None:
        self.cases = 0
        self._total = self._running_mean = self._squares = 0.0

    def add(self, mean: float) -> None:
        self.cases += 1
        self._total += mean
        delta = mean - self._running_mean
        self._running_mean += delta / self.cases
        self._squares += delta * (mean - self._running_mean)

    def estimate(self, scale: Scale, in_range: bool) -> Estimate:
        """Estimate the mean. `in_range` says that the values lie on the scale, as an outside harness's need not."""
        cases = self.cases
        value = _finite(self._total / cases if self._squares else self._running_mean) if cases else None
        stderr = _finite(math.sqrt(abs(self._squares) / (cases - 1) / cases)) if cases > 1 else None
        ci95 = None
        if value is not None and in_range and math.isfinite(width := scale.width):
            ends = _interval((value - scale.low) / width, self._squares / width / width, cases)
            ci95 = [scale.low + end * width for end in ends]
        elif value is not None and stderr is not None:
            low, high = (scale.low, scale.high) if in_range else (-math.inf, math.inf)
            ci95 = [max(low, value - _Z * stderr), min(high, value + _Z * stderr)]
        return {"value": value, "stderr": stderr, "ci95": ci95}


class _ScoreSummarizer:
    """One score's part of a summary in the making."""

    def __init__(self, name: str, spec: ScoreSpec) -> None:
        self.name, self.owner, self.scale = name, spec.scorer, spec.scale
        self._best = spec.scale.best
        self.scored = self.failed = self.skipped = self.scorer_errors = self.lost = 0
        self.scored_total = 0.0
        self.in_range = True
        # The current case.
        self.trials = self.passes = 0
        self.total = 0.0
        # The finished cases' means, and how many had each count of trials and passes.
        self.means = CaseMeans()
        self.shapes: dict[tuple[int, int], int] = defaultdict(int)

    def add(self, measurements: Measurements) -> None:
        value = counted(measurements, self.name, self.scale)
        if value is None:
            errors = measurements["scorer_errors"]
            if measurements["outcome"] == "lost":
                self.lost += 1
            elif measurements["outcome"] != "ok":
                self.failed += 1
            elif self.name in errors or (self.owner in errors and self.name not in measurements["scores"]):
                self.scorer_errors += 1
            else:
                self.skipped += 1
            return
        self.trials += 1
        self.total += value
        if value == self._best:
            self.passes += 1
        elif not self.scale.holds(value):
            self.in_range = False
        if measurements["scores"].get(self.name) is not None:
            self.scored += 1
            self.scored_total += value
        else:
            self.failed += 1

    def end_case(self) -> float | None:
        if not self.trials:
            return None
        # A sum of equal values, such as 0.1, can pick up rounding.
        mean = self._best if self.passes == self.trials and self._best else self.total / self.trials
        self.means.add(mean)
        self.shapes[self.trials, self.passes] += 1
        self.trials = self.passes = 0
        self.total = 0.0
        return mean

    def mean(self) -> ScoreMean:
        return {"mean": _finite(self.scored_total / self.scored), "count": self.scored}

    def stats(self) -> ScoreStats:
        pass_at_k, pass_hat_k = _pass_rates({} if self._best is None else self.shapes)
        return {
            **self.means.estimate(self.scale, self.in_range),
            **self.scale.document(),
            "scored": self.scored,
            "failed": self.failed,
            "skipped": self.skipped,
            "scorer_errors": self.scorer_errors,
            "lost": self.lost,
            "pass_at_k": pass_at_k,
            "pass_hat_k": pass_hat_k,
        }


def _interval(mean: float, squares: float, cases: int) -> list[float]:
    """Return a 95% interval for the mean of case values in [0, 1], given their summed squared deviations.

    It is Wilson's interval, exactly so when every case is 0 or 1. Averaged trials and continuous scores
    vary less than that, so the sample size is scaled up by the ratio of the two variances. The ratio is
    taken with z²/2 imagined cases at each of 0 and 1, so that a few cases that happen to agree prove little.
    """
    z2, mean = _Z * _Z, min(max(mean, 0.0), 1.0)
    padded_mean = (cases * mean + z2 / 2) / (cases + z2)
    padded_variance = (squares + cases * mean * mean + z2 / 2) / (cases + z2) - padded_mean**2
    size = cases * padded_mean * (1 - padded_mean) / padded_variance
    centre = (size * mean + z2 / 2) / (size + z2)
    half = _Z * math.sqrt(size * mean * (1 - mean) + z2 / 4) / (size + z2)
    return [max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))]


def _pass_rates(shapes: Mapping[tuple[int, int], int]) -> tuple[dict[str, float], dict[str, float]]:
    """Return pass@k and pass^k: the chance that any, and that all, of k trials drawn from a case pass."""
    any_pass: dict[int, float] = defaultdict(float)
    all_pass: dict[int, float] = defaultdict(float)
    eligible: dict[int, int] = defaultdict(int)
    for (trials, passes), cases in sorted(shapes.items()):
        none = every = 1.0
        for drawn in range(trials):
            none *= max(0, trials - passes - drawn) / (trials - drawn)
            every *= max(0, passes - drawn) / (trials - drawn)
            any_pass[drawn + 1] += cases * (1 - none if drawn else every)
            all_pass[drawn + 1] += cases * every
            eligible[drawn + 1] += cases
    return (
        {str(k): any_pass[k] / cases for k, cases in eligible.items()},
        {str(k): all_pass[k] / cases for k, cases in eligible.items()},
    )


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
