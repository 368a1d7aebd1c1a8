"""The gates that need no baseline, as pure functions of a summary."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.analysis.usage import usage_by_caller
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.figures import count, duration_or_unknown, score, usd_or_unknown
from evalfleet_core.gates.regression import exceeds
from evalfleet_core.model.experiments import Experiment, Gates
from evalfleet_core.model.summary import Summary, Totals
from evalfleet_core.model.verdict import Threshold

ScoreGate = Literal["min_score", "max_score"]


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
    """An experiment's count of errors, against a `--max-errors`."""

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


def error_gate(experiment: Experiment, max_errors: str | None = None) -> ErrorGate:
    """Count the experiment's errors against `max_errors`, which defaults to the one that it pinned."""
    if max_errors is None:
        max_errors = plan.get("max_errors", "0") if (plan := experiment["plan"]) else "0"
    allowed = allowed_errors(max_errors, experiment["progress"]["total"])
    return ErrorGate(summary_of(experiment)["errors"], allowed, max_errors)


def parse_bounds(gate: ScoreGate, pairs: Iterable[str]) -> dict[str, float]:
    """Read each `NAME=VALUE`. Of several bounds on one score, the strictest holds."""
    bounds: dict[str, float] = {}
    for pair in pairs:
        name, _, given = pair.rpartition("=")
        try:
            bound = float(given)
        except ValueError:
            bound = math.nan
        if not (name and math.isfinite(bound)):
            example = "exact_match=0.9" if gate == "min_score" else "edits=12"
            raise InputError(f"{flag_of(gate)} takes NAME=VALUE, such as {example}, not {pair!r}.")
        bounds[name] = (max if gate == "min_score" else min)(bound, bounds.get(name, bound))
    return bounds


def score_bounds(gates: Gates) -> Iterator[tuple[ScoreGate, str, float]]:
    """Yield each bound on a score: its gate, the score's name, and the bound."""
    yield from (("min_score", name, floor) for name, floor in gates.get("min_scores", {}).items())
    yield from (("max_score", name, ceiling) for name, ceiling in gates.get("max_scores", {}).items())


def flag_of(gate: str) -> str:
    return "--" + gate.replace("_", "-")


def check_thresholds(summary: Summary, gates: Gates) -> list[Threshold]:
    thresholds: list[Threshold] = []
    for kind, name, bound in score_bounds(gates):
        value = stats["value"] if (stats := summary["stats"].get(name)) else None
        passed = value is not None and not (
            exceeds(bound, value) if kind == "min_score" else exceeds(value, bound)
        )
        thresholds.append(Threshold(gate=kind, score=name, limit=bound, value=value, passed=passed))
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
    floor = threshold["gate"] == "min_score"
    seems_met = value is not None and (bound <= float(shown) if floor else float(shown) <= bound)
    if seems_met and not threshold["passed"]:
        shown = f"{value:.12g}"  # Rounding would show a near miss as meeting the threshold.
    return threshold["score"] or "", shown, f"at {'least' if floor else 'most'} {bound:g}"


def unknown_scores(gates: Gates, known: Collection[str]) -> list[str]:
    """Return a message for each bound on a score that the eval does not have."""
    return [
        f"{flag_of(gate)} names {name!r}, which is not a score of this eval. "
        f"Its scores: {', '.join(known) or 'none'}."
        for gate, name, _ in score_bounds(gates)
        if name not in known
    ]


def is_metered(usage: Totals) -> bool:
    """Say whether anything was counted. If not, the cost is not known to be nothing."""
    return any(map(usage.get, ("llm_calls", "input_tokens", "output_tokens", "cost_usd")))


def metered_costs(summary: Summary) -> list[float | None]:
    """Return the cost of the agent, the scorers, each role and superseded attempts, where it was metered."""
    parts = *usage_by_caller(summary).values(), summary.get("superseded_usage")
    return [usage["cost_usd"] for usage in parts if usage and is_metered(usage)]


def total_cost_usd(summary: Summary, *, with_reused: bool = False) -> float | None:
    """Return what was paid for the experiment in all, if it was metered and is all known."""
    costs = metered_costs(summary)
    if not costs or None in costs:
        return None
    usages = () if with_reused else usage_by_caller(summary).values()
    reused = sum(usage.get("reused_cost_usd", 0) for usage in usages)
    return max(0.0, round(sum(cost or 0.0 for cost in costs) - reused, 9 if reused else 12))


def latency_s(summary: Summary, percentile: Literal["p50", "p90"]) -> float | None:
    """Return a percentile of the trials' durations, or None if nothing was timed, as by some outside harnesses."""
    spread = summary["percentiles"]["duration_s"]
    return spread[percentile] if spread and any(spread.values()) else None
