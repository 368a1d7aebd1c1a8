"""The gates that need no baseline, as pure functions of a summary."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

from evalfleet_core.base.errors import InputError

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Experiment, Gates


class Threshold(TypedDict):
    gate: Literal["min_score", "max_total_cost_usd", "max_p90_latency_s"]
    score: str | None
    limit: float
    value: float | None
    """None is unknown, and passes no limit."""
    passed: bool


def allowed_errors(limit: str, total: int) -> int:
    """How many of `total` trials may fail under a `--max-errors` of `N` or `P%`."""
    if re.fullmatch(r"[0-9]{1,18}", limit):
        return int(limit)
    if re.fullmatch(r"[0-9]{0,3}\.?[0-9]{1,9}%", limit):
        from fractions import Fraction  # In floats, 29% of 100 is under 29.

        if (percent := Fraction(limit[:-1])) <= 100:
            return percent * total // 100
    raise InputError(
        f"--max-errors takes a count such as 3, or a share up to 100% such as 0.5%, not {limit!r}."
    )


class ErrorGate(NamedTuple):
    errors: int
    """Trials with a failed outcome or a scorer error."""
    allowed: int
    limit: str

    @property
    def passed(self) -> bool:
        return self.errors <= self.allowed


def error_gate(experiment: "Experiment") -> ErrorGate:
    plan, summary = experiment["plan"], experiment["summary"]
    assert summary is not None, "only a summary can be gated"
    limit = plan.get("max_errors", "0") if plan else "0"
    return ErrorGate(summary["errors"], allowed_errors(limit, experiment["progress"]["total"]), limit)


def check_thresholds(summary: Mapping[str, Any], gates: "Gates") -> list[Threshold]:
    from evalfleet_core.gates.regression import exceeds

    limits: list[Threshold] = []
    for name, floor in gates.get("min_scores", {}).items():
        value = summary["stats"].get(name, {}).get("value")
        passed = value is not None and not exceeds(floor, value)
        limits.append(Threshold(gate="min_score", score=name, limit=floor, value=value, passed=passed))
    ceilings: dict[Literal["max_total_cost_usd", "max_p90_latency_s"], float | None] = {
        "max_total_cost_usd": total_cost_usd(summary),
        "max_p90_latency_s": latency_s(summary, "p90"),
    }
    for gate, value in ceilings.items():
        if (ceiling := gates.get(gate)) is not None:
            passed = value is not None and not exceeds(value, ceiling)
            limits.append(Threshold(gate=gate, score=None, limit=ceiling, value=value, passed=passed))
    return limits


def require_scores(wanted: Iterable[str], known: Collection[str]) -> None:
    for name in wanted:
        if name not in known:
            raise InputError(
                f"--min-score names {name!r}, which is not a score of this eval. "
                f"Its scores: {', '.join(known) or 'none'}."
            )


def total_cost_usd(summary: Mapping[str, Any]) -> float | None:
    """Of the agent, the scorers and superseded attempts. None if any part is unknown, or none was metered."""
    costs = [
        usage["cost_usd"]
        for key in ("usage", "scorer_usage", "superseded_usage")
        if (usage := summary.get(key))
        and any(usage.get(sign) for sign in ("llm_calls", "input_tokens", "output_tokens", "cost_usd"))
    ]
    return round(sum(costs), 12) if costs and None not in costs else None


def latency_s(summary: Mapping[str, Any], percentile: str) -> float | None:
    """None where nothing was timed, as when an outside client sends no durations."""
    spread: dict[str, float] | None = summary.get("percentiles", {}).get("duration_s")
    return spread[percentile] if spread and any(spread.values()) else None
