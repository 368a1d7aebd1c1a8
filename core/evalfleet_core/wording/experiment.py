"""What is said about an experiment, in the terminal's report and on its page alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from evalfleet_core.base.figures import cost, count, duration_or_unknown, safe, score, usd_or_unknown

if TYPE_CHECKING:
    from evalfleet_core.gates.thresholds import Threshold
    from evalfleet_core.model.experiments import Experiment, Plan

_NOUNS = {
    "tool_calls": "tool call",
    "llm_calls": "model call",
    "input_tokens": "input token",
    "output_tokens": "output token",
}


def cases_fact(plan: Plan | None) -> str:
    """Where a run's cases came from and how they were selected; empty for all of an eval's `data`."""
    if plan is None:
        return ""
    dataset, selection = plan.get("dataset"), plan.get("selection", {})
    parts = [f"dataset {safe(dataset['name'])} at revision {dataset['revision']}"] if dataset else []
    if tags := selection.get("tags"):
        parts.append(f"tagged {safe(' or '.join(tags), 100)}")
    if case_ids := selection.get("case_ids"):
        parts.append(f"only {safe(', '.join(case_ids), 100)}")
    if sample := selection.get("sample"):
        parts.append(f"a sample of {sample:,} with seed {selection.get('seed', 0)}")
    if limit := selection.get("limit"):
        parts.append(f"the first {limit:,}")
    return "; ".join(parts)


def basis(stats: Mapping[str, Any]) -> list[str]:
    """How one score counted the trials. Scorer errors, if there were any, come last."""
    parts = [f"{stats['scored']:,} scored"]
    if stats["failed"]:
        parts.append(f"{stats['failed']:,} failed (counted as 0)")
    if stats["skipped"]:
        parts.append(f"{stats['skipped']:,} skipped")
    if stats.get("lost"):
        parts.append(f"{stats['lost']:,} lost")
    if stats["scorer_errors"]:
        parts.append(count(stats["scorer_errors"], "scorer error"))
    return parts


def describe_threshold(limit: Threshold) -> tuple[str, str, str]:
    """What it limits, the value that was reached, and what that must be."""
    value, bound = limit["value"], limit["limit"]
    if limit["gate"] == "max_total_cost_usd":
        return "Total cost", usd_or_unknown(value), f"at most ${bound:g}"
    if limit["gate"] == "max_p90_latency_s":
        return "Latency p90", duration_or_unknown(value), f"at most {bound:g}s"
    shown = "unknown" if value is None else score(value)
    if value is not None and value < bound <= float(shown) and not limit["passed"]:
        shown = f"{value:.12g}"  # Rounding would show a near miss as meeting the limit.
    return limit["score"] or "", shown, f"at least {bound:g}"


def resume_arguments(experiment: Experiment) -> list[str]:
    """Those of the command that goes on with it."""
    limit = experiment.get("max_cost_usd")
    reached = limit is not None and experiment["tally"].get("cost_usd", 0) >= limit
    return ["resume", experiment["experiment_id"], *(["--max-cost", "USD"] if reached else [])]


def usage_facts(summary: Mapping[str, Any]) -> dict[str, list[str]]:
    """Lines for the report's list of facts, by label."""
    retries = {"retries": "of the agent", "scorer_retries": "of scorers"}
    return {
        "Usage": _totals(summary.get("usage", {})),
        "Scorers' usage": _totals(summary.get("scorer_usage", {})),
        "Superseded": _totals(summary.get("superseded_usage", {})),
        "Retries": [f"{summary[key]:,} {whose}" for key, whose in retries.items() if key in summary],
    }


def _totals(usage: Mapping[str, Any]) -> list[str]:
    parts = [count(usage[key], noun) for key, noun in _NOUNS.items() if usage.get(key)]
    if usage.get("llm_calls") or usage.get("cost_usd") is not None:
        parts.append(cost(usage, unknown="cost unknown"))
    return parts
