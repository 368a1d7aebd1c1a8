"""The gates that need no baseline, as pure functions of a summary."""

import re
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.figures import count, duration_or_unknown, score, usd_or_unknown
from evalfleet_core.gates.regression import exceeds
from evalfleet_core.model.comparison import Threshold
from evalfleet_core.model.experiments import Experiment, Gates
from evalfleet_core.model.summary import Summary


def allowed_errors(max_errors: str, total: int) -> int:
    """Return how many of `total` trials may fail under a `--max-errors` of `N` or `P%`."""
    if re.fullmatch(r"[0-9]{1,18}", max_errors):
        return int(max_errors)
    if share := re.fullmatch(r"([0-9]{0,3}\.?[0-9]{1,9})%", max_errors):
        whole, _, decimals = share[1].partition(".")  # In floats, 29% of 100 is under 29.
        if (parts := int(whole + decimals)) <= (out_of := 100 * int(10 ** len(decimals))):
            return parts * total // out_of
    raise InputError(
        f"--max-errors takes a count such as 3, or a share up to 100% such as 0.5%, not {max_errors!r}."
    )


class ErrorGate(NamedTuple):
    """An experiment's count of errors, against the `--max-errors` that it pinned."""

    errors: int
    allowed: int
    max_errors: str

    @property
    def passed(self) -> bool:
        return self.errors <= self.allowed

    @property
    def is_share(self) -> bool:
        return not self.max_errors.isdigit()

    def describe(self) -> str:
        """Return a phrase such as `3 errors, over --max-errors 1% (2 trials)`."""
        flag = f"--max-errors {self.max_errors}"
        if self.is_share:
            flag += f" ({count(self.allowed, 'trial')})"
        return f"{count(self.errors, 'error')}, {'within' if self.passed else 'over'} {flag}"


def error_gate(experiment: Experiment) -> ErrorGate:
    max_errors = plan.get("max_errors", "0") if (plan := experiment["plan"]) else "0"
    allowed = allowed_errors(max_errors, experiment["progress"]["total"])
    return ErrorGate(summary_of(experiment)["errors"], allowed, max_errors)


def check_thresholds(summary: Summary, gates: Gates) -> list[Threshold]:
    thresholds: list[Threshold] = []
    for name, floor in gates.get("min_scores", {}).items():
        value = stats["value"] if (stats := summary["stats"].get(name)) else None
        passed = value is not None and not exceeds(floor, value)
        thresholds.append(Threshold(gate="min_score", score=name, limit=floor, value=value, passed=passed))
    ceilings: dict[Literal["max_total_cost_usd", "max_p90_latency_s"], float | None] = {
        "max_total_cost_usd": total_cost_usd(summary),
        "max_p90_latency_s": latency_s(summary, "p90"),
    }
    for gate, value in ceilings.items():
        if (ceiling := gates.get(gate)) is not None:
            passed = value is not None and not exceeds(value, ceiling)
            thresholds.append(Threshold(gate=gate, score=None, limit=ceiling, value=value, passed=passed))
    return thresholds


def describe_threshold(threshold: Threshold) -> tuple[str, str, str]:
    """Return in words what the threshold bounds, the value that was reached, and what that must be."""
    value, bound = threshold["value"], threshold["limit"]
    if threshold["gate"] == "max_total_cost_usd":
        return "Total cost", usd_or_unknown(value), f"at most ${bound:g}"
    if threshold["gate"] == "max_p90_latency_s":
        return "Latency p90", duration_or_unknown(value), f"at most {bound:g}s"
    shown = "unknown" if value is None else score(value)
    if value is not None and value < bound <= float(shown) and not threshold["passed"]:
        shown = f"{value:.12g}"  # Rounding would show a near miss as meeting the threshold.
    return threshold["score"] or "", shown, f"at least {bound:g}"


def require_scores(wanted: Iterable[str], known: Collection[str]) -> None:
    for name in wanted:
        if name not in known:
            raise InputError(
                f"--min-score names {name!r}, which is not a score of this eval. "
                f"Its scores: {', '.join(known) or 'none'}."
            )


def total_cost_usd(summary: Summary) -> float | None:
    """Return what the agent, the scorers and superseded attempts cost, if it was metered and is all known."""
    costs = [
        usage["cost_usd"]
        for usage in (summary["usage"], summary.get("scorer_usage"), summary.get("superseded_usage"))
        if usage and any(map(usage.get, ("llm_calls", "input_tokens", "output_tokens", "cost_usd")))
    ]
    return round(sum(cost or 0.0 for cost in costs), 12) if costs and None not in costs else None


def latency_s(summary: Summary, percentile: Literal["p50", "p90"]) -> float | None:
    """Return a percentile of the trials' durations, or None if nothing was timed, as by some outside harnesses."""
    spread = summary["percentiles"]["duration_s"]
    return spread[percentile] if spread and any(spread.values()) else None
