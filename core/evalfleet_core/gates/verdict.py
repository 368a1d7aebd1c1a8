"""The verdict on an experiment or a comparison: every gate, decided in one place."""

from collections.abc import Iterable
from typing import NamedTuple

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.errors import InputError
from evalfleet_core.gates.thresholds import check_thresholds, describe_threshold, error_gate, require_scores
from evalfleet_core.model.comparison import Comparison, Decision, GatedComparison, Threshold
from evalfleet_core.model.experiments import Experiment, Gates
from evalfleet_core.model.summary import Summary

NO_PREVIOUS = "This eval had no completed run to be the baseline, so nothing was compared."


class Verdict(NamedTuple):
    """Whether every gate was met, and if not, why. `passed` is None unless what was judged is completed."""

    passed: bool | None
    thresholds: list[Threshold]
    reasons: list[str]
    warnings: list[str]
    gates_missed: int = 0
    misconfigured: bool = False
    """A threshold names a score that the eval does not have."""


def pinned_gates(experiment: Experiment) -> Gates:
    return experiment["plan"].get("gates", {}) if experiment["plan"] else {}


def judge_experiment(experiment: Experiment, comparison: Decision | None) -> Verdict:
    """Judge an experiment by the gates that it pinned. `comparison` is with its baseline, if it has one."""
    if experiment["status"] != "completed":
        return Verdict(None, [], [], [])
    gates, summary, errors = pinned_gates(experiment), summary_of(experiment), error_gate(experiment)
    thresholds = check_thresholds(summary, gates)
    met = [errors.passed, *(threshold["passed"] for threshold in thresholds)]
    if comparison:  # Its reasons cover the errors too.
        reasons, warnings = list(comparison["reasons"]), list(comparison["warnings"])
        met.append(comparison["verdict"] == "pass")
    else:
        reasons = [] if errors.passed else [f"Gate failed with {errors.describe()}."]
        warnings = [NO_PREVIOUS] if "baseline" in gates and not gates["baseline"] else []
    reasons += _reasons(one for one in thresholds if one["score"] in (None, *summary["stats"]))
    verdict = Verdict(all(met), thresholds, reasons, warnings, met.count(False))
    try:
        require_scores(gates.get("min_scores", ()), summary["stats"])
    except InputError as error:
        return verdict._replace(reasons=[*reasons, str(error)], misconfigured=True)
    return verdict


def judge_comparison(comparison: Comparison, candidate: Summary, gates: Gates) -> Verdict:
    """Judge a comparison, and its candidate's summary by the thresholds among `gates`.

    It raises `InputError` if a threshold names a score that the candidate does not have.
    """
    if not comparison["baseline"]["status"] == comparison["candidate"]["status"] == "completed":
        return Verdict(None, [], comparison["reasons"], comparison["warnings"])
    require_scores(gates.get("min_scores", ()), candidate["stats"])
    thresholds = check_thresholds(candidate, gates)
    met = [comparison["verdict"] == "pass", *(threshold["passed"] for threshold in thresholds)]
    reasons = comparison["reasons"] + _reasons(thresholds)
    return Verdict(all(met), thresholds, reasons, comparison["warnings"], met.count(False))


def with_verdict(comparison: Comparison, verdict: Verdict) -> GatedComparison:
    """Add the verdict to the comparison, in which a missed threshold then counts as a regression."""
    word = "regression" if comparison["verdict"] == "pass" and not verdict.passed else comparison["verdict"]
    return {**comparison, "verdict": word, "reasons": verdict.reasons, "gates": verdict.thresholds}


def _reasons(thresholds: Iterable[Threshold]) -> list[str]:
    missed = (describe_threshold(threshold) for threshold in thresholds if not threshold["passed"])
    return [f"{name} is {value}, and must be {bound}." for name, value, bound in missed]
