"""Tokens, cost and latency, as the terminal shows them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from evalfleet_cli.render.text import duration, paint, safe, table
from evalfleet_core.base.figures import cost, usd

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Experiment

_COLUMNS = {
    "Calls": "llm_calls",
    "Input": "input_tokens",
    "Cached": "cached_tokens",
    "Output": "output_tokens",
}
_PERCENTILES = ("p50", "p90", "p99")


def model_lines(summary: Mapping[str, Any]) -> list[str]:
    rows = [
        [safe(name, 60), caller, *(f"{own[key]:,}" for key in _COLUMNS.values()), cost(own)]
        for caller, key in (("agent", "usage"), ("scorers", "scorer_usage"))
        for name, own in summary.get(key, {}).get("models", {}).items()
    ]
    titles = [paint(title, "quiet") for title in ("Model", "Called by", *_COLUMNS, "Cost")]
    return list(table([titles, *rows], right=range(2, 7))) if rows else []


def percentile_lines(summary: Mapping[str, Any]) -> list[str]:
    forms: dict[str, tuple[str, Callable[[Any], str]]] = {
        "duration_s": ("Latency", duration),
        "tokens": ("Tokens", "{:,}".format),
        "cost_usd": ("Cost", usd),
    }
    rows = [
        [label, *(show(spread[name]) for name in _PERCENTILES)]
        for key, (label, show) in forms.items()
        if (spread := summary.get("percentiles", {}).get(key))
    ]
    titles = [paint(title, "quiet") for title in ("Per trial", *_PERCENTILES)]
    return list(table([titles, *rows], right=range(1, 4))) if rows else []


def cost_warnings(experiment: Experiment) -> list[str]:
    """Why the cost so far may be more than is known."""
    tally = experiment["tally"]
    warnings = [_unpriced_warning(model, experiment) for model in tally.get("unpriced", ())]
    if (
        experiment.get("max_cost_usd")
        and tally["outcomes"].get("ok")
        and not (warnings or tally.get("cost_usd"))
    ):
        warnings.append(
            "No cost has been seen so far, so --max-cost limits nothing. If the agent calls a model, install its "
            "library's instrumentor, as with `pip install 'evalfleet[openai]'`, or call record_usage()."
        )
    return warnings


def _unpriced_warning(model: str, experiment: Experiment) -> str:
    warning = (
        f"The cost of {model} is unknown, and counts toward no total. "
        "It has no known price (give one with Eval(prices=...)), or a call to it reported no tokens."
    )
    if experiment.get("max_cost_usd") is not None:
        warning += " --max-cost cannot limit it."
    if (plan := experiment["plan"]) and plan.get("budgets_cost"):
        warning += " Budget(max_cost_usd=...) cannot limit it."
    if plan and "max_total_cost_usd" in plan.get("gates", {}):
        warning += " The --max-total-cost gate will fail."
    return warning
