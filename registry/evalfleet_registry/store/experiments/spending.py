"""An experiment's running bill, kept in its tally."""

from collections.abc import Iterable
from typing import Any, TypedDict

from evalfleet_core.analysis.usage import MAX_MODELS
from evalfleet_core.model.results import Measurements, Usage
from evalfleet_core.model.working import Commit
from evalfleet_core.traces.usage import known_cost_usd

_REMEMBERED_ATTEMPTS = 200


class Spending(TypedDict, total=False):
    """What an experiment has spent. It is empty until a model is called."""

    cost_usd: float
    unpriced: list[str]
    superseded: dict[str, Any]
    superseded_attempts: list[str]


def add(sums: Spending, measurements: Measurements) -> None:
    """Count what a trial's agent and scorers spent."""
    for usage in _usages(measurements):
        sums["cost_usd"] = round(sums.get("cost_usd", 0) + known_cost_usd(usage), 12)
        unpriced = {name for name, own in usage.get("models", {}).items() if own["cost_usd"] is None}
        sums["unpriced"] = sorted({*sums.get("unpriced", ()), *unpriced})[:MAX_MODELS]


def add_superseded(sums: Spending, commits: Iterable[Commit]) -> bool:
    """Count attempts whose results were discarded, once though a worker repeats them. Say if any was new."""
    counted = sums.get("superseded_attempts", [])
    new = [commit for commit in commits if _usages(commit["marks"]) and commit["trace_id"] not in counted]
    for commit in new:
        add(sums, commit["marks"])
        total = sums.setdefault("superseded", {"attempts": 0, "cost_usd": 0.0})
        total["attempts"] += 1
        for usage in _usages(commit["marks"]):
            for key in ("input_tokens", "output_tokens", "llm_calls"):
                total[key] = total.get(key, 0) + usage[key]
            so_far, more = total["cost_usd"], usage["cost_usd"]
            total["cost_usd"] = None if so_far is None or more is None else round(so_far + more, 12)
        counted.append(commit["trace_id"])
        sums["superseded_attempts"] = counted[-_REMEMBERED_ATTEMPTS:]
    return bool(new)


def summary(sums: Spending) -> dict[str, Any]:
    """Return the part of a summary that the results cannot give."""
    return {"superseded_usage": sums["superseded"]} if "superseded" in sums else {}


def _usages(measurements: Measurements) -> list[Usage]:
    usages = measurements["usage"], measurements.get("scorer_usage")
    return [usage for usage in usages if usage and usage["llm_calls"]]
