"""Whether a sample settles the gates other than the step and the drift, so that the rest of the run would agree."""

import math
from collections.abc import Iterable

from evalfleet_core.analysis.summary import CaseMeans, summary_of
from evalfleet_core.gates.thresholds import error_gate
from evalfleet_core.gates.verdict import Against
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.results import Measurements
from evalfleet_core.model.scale import Scale
from evalfleet_core.model.verdict import Threshold, Verdict
from evalfleet_core.traces.model_calls import known_cost_usd

_Z = 3.0
"""A figure is settled once it is this many standard errors from its limit."""
_Z_OF_CI95 = 1.96
_SLOW_SHARE = 0.1
_UNSCORED_SHARE = 0.1


def are_settled(
    sample: Experiment, against: Against, verdict: Verdict, trials: Iterable[Measurements]
) -> bool:
    """Say so, given the verdict that the sample would get. The `cases` gate always is, since it needs no result."""
    if {"unknown_score", "coverage", "scores"} & {*verdict["failed"]}:
        return False
    paired = against.cases["paired"]
    if 2 * against.cases["added"]["count"] > paired:  # Coverage may yet become a gate.
        return False
    for pairs in against.step.values():
        if pairs.baseline_only and _share_interval(pairs.baseline_only, paired)[1] > _UNSCORED_SHARE:
            return False
    limits = {limit["gate"]: limit for limit in verdict["gates"]}
    cost, latency = limits.get("max_total_cost_usd"), limits.get("max_p90_latency_s")
    return (
        _errors_are_settled(sample)
        and all(_score_is_settled(sample, limit) for limit in verdict["gates"] if limit["score"] is not None)
        and (not (cost or latency) or _spending_is_settled(sample, trials, cost, latency))
    )


def _errors_are_settled(sample: Experiment) -> bool:
    """A sample without an error counts as settled, or no run under `--max-errors 0` could stop."""
    gate, progress = error_gate(sample), sample["progress"]
    if not (gate.errors and gate.passed):
        return True
    to_come = _share_interval(gate.errors, progress["done"])[1] * (progress["total"] - progress["done"])
    return gate.errors + to_come <= gate.allowed


def _score_is_settled(sample: Experiment, limit: Threshold) -> bool:
    stats = summary_of(sample)["stats"][limit["score"] or ""]
    if (value := stats["value"]) is None or stats["ci95"] is None:
        return False
    low, high = (value + (end - value) * _Z / _Z_OF_CI95 for end in stats["ci95"])
    return not low <= limit["limit"] <= high


def _spending_is_settled(
    sample: Experiment, trials: Iterable[Measurements], cost: Threshold | None, latency: Threshold | None
) -> bool:
    costs, slow = CaseMeans(), 0
    for trial in trials:
        usages = filter(None, (trial["usage"], trial.get("scorer_usage")))
        costs.add(sum(known_cost_usd(usage) - usage.get("reused_cost_usd", 0) for usage in usages))
        slow += latency is not None and trial["duration_s"] > latency["limit"]
    if latency:
        low, high = _share_interval(slow, costs.cases)
        if latency["value"] is None or low <= _SLOW_SHARE <= high:
            return False
    if cost and cost["passed"]:
        each = costs.estimate(Scale(high=math.inf), in_range=True)
        dearest = (each["value"] or 0) + _Z * (each["stderr"] or 0)
        left = sample["progress"]["total"] - costs.cases
        return (cost["value"] or 0) + left * dearest <= cost["limit"]
    # A cost only grows, so one that is over its limit stays so.
    return cost is None or cost["value"] is not None


def _share_interval(found: int, out_of: int) -> tuple[float, float]:
    """Return Wilson's interval for a share."""
    centre = found + _Z * _Z / 2
    half = _Z * math.sqrt(found * (out_of - found) / out_of + _Z * _Z / 4)
    return (centre - half) / (out_of + _Z * _Z), (centre + half) / (out_of + _Z * _Z)
