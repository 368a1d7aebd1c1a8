"""What is said about an experiment, in the terminal's report and on its page alike."""

from collections.abc import Mapping
from typing import Any

from evalfleet_core.base.figures import cost, count, safe
from evalfleet_core.model.experiments import Experiment, Plan
from evalfleet_core.model.results import CaseName
from evalfleet_core.model.summary import ScoreStats, Summary

_NOUNS = {
    "tool_calls": "tool call",
    "llm_calls": "model call",
    "input_tokens": "input token",
    "output_tokens": "output token",
}


def case_name(case: CaseName) -> str:
    """Return the id by which people know a case: for a dataset's record, the one in the pushed file."""
    return case.get("case_alias") or case["case_id"]


def cases_fact(plan: Plan | None) -> str:
    """Say where a run's cases came from and how they were selected, unless they are all of its `data`."""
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


def basis(stats: ScoreStats) -> list[str]:
    """Say how one score counted the trials. Scorer errors, if there were any, come last."""
    parts = [f"{stats['scored']:,} scored"]
    if stats["failed"]:
        parts.append(f"{stats['failed']:,} failed (counted as 0)")
    if stats["skipped"]:
        parts.append(f"{stats['skipped']:,} skipped")
    if stats["lost"]:
        parts.append(f"{stats['lost']:,} lost")
    if stats["scorer_errors"]:
        parts.append(count(stats["scorer_errors"], "scorer error"))
    return parts


def resume_arguments(experiment: Experiment) -> list[str]:
    """Return the arguments of the `evalfleet` command that goes on with the experiment."""
    limit = experiment.get("max_cost_usd")
    reached = limit is not None and experiment["tally"].get("cost_usd", 0) >= limit
    return ["resume", experiment["experiment_id"], *(["--max-cost", "USD"] if reached else [])]


def usage_facts(summary: Summary) -> dict[str, list[str]]:
    """Return the lines for the report's list of facts, by label."""
    retries = {"of the agent": summary.get("retries"), "of scorers": summary.get("scorer_retries")}
    return {
        "Usage": _totals(summary["usage"]),
        "Scorers' usage": _totals(summary.get("scorer_usage", {})),
        "Superseded": _totals(summary.get("superseded_usage", {})),
        "Retries": [f"{number:,} {whose}" for whose, number in retries.items() if number is not None],
    }


def _totals(usage: Mapping[str, Any]) -> list[str]:
    parts = [count(usage[key], noun) for key, noun in _NOUNS.items() if usage.get(key)]
    if usage.get("llm_calls") or usage.get("cost_usd") is not None:
        parts.append(cost(usage, unknown="cost unknown"))
    return parts
