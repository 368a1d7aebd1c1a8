"""An experiment's running figures and bill, so that watching it never reads its results."""

from collections.abc import Iterable, Mapping
from typing import Any, NotRequired, TypedDict

from evalfleet_core.analysis.usage import MAX_MODELS
from evalfleet_core.model.experiments import PinnedScorer, Tally
from evalfleet_core.model.results import Measurements, Usage
from evalfleet_core.model.working import Commit
from evalfleet_core.traces.model_calls import known_cost_usd

_REMEMBERED_ATTEMPTS = 200


class Sums(TypedDict):
    """The stored totals from which a `Tally` is made. The optional ones are absent until a model is called."""

    outcomes: dict[str, int]
    scorer_errors: int
    owners: dict[str, str]
    """The scorer behind each score name seen so far."""
    scores: dict[str, list[float]]
    """By name: the values' total, their count, and how many of them were of failed trials."""
    cost_usd: NotRequired[float]
    unpriced: NotRequired[list[str]]
    superseded: NotRequired[dict[str, Any]]
    superseded_attempts: NotRequired[list[str]]


def empty() -> Sums:
    return {"outcomes": {}, "scorer_errors": 0, "owners": {}, "scores": {}}


def add(sums: Sums, measurements: Measurements, score_owners: Mapping[str, str]) -> None:
    outcome = measurements["outcome"]
    sums["outcomes"][outcome] = sums["outcomes"].get(outcome, 0) + 1
    sums["scorer_errors"] += bool(measurements["scorer_errors"])
    _add_spending(sums, measurements)
    sums["owners"].update(score_owners)
    for name, value in measurements["scores"].items():
        sums["owners"].setdefault(name, name)
        if value is not None:
            total, count, failed = sums["scores"].get(name, (0, 0, 0))
            sums["scores"][name] = [total + value, count + 1, failed + (outcome != "ok")]


def add_superseded(sums: Sums, commits: Iterable[Commit]) -> bool:
    """Count attempts whose results were discarded, once though a worker repeats them. Say if any was new."""
    counted = sums.get("superseded_attempts", [])
    new = [commit for commit in commits if _usages(commit["marks"]) and commit["trace_id"] not in counted]
    for commit in new:
        _add_spending(sums, commit["marks"])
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


def summary(sums: Sums) -> dict[str, Any]:
    """Return the part of a summary that the results cannot give."""
    return {"superseded_usage": sums["superseded"]} if "superseded" in sums else {}


def owners(sums: Sums, scorers: Iterable[PinnedScorer]) -> dict[str, str]:
    """Return every score's scorer, in the eval's order. A scorer that has given no score stands for itself."""
    ordered: dict[str, str] = {}
    for scorer in (pinned["name"] for pinned in scorers):
        names = sorted(name for name, owner in sums["owners"].items() if owner == scorer)
        ordered.update(dict.fromkeys(names or [scorer], scorer))
    return ordered | sums["owners"]


def view(sums: Sums, scorers: Iterable[PinnedScorer]) -> Tally:
    agent_failures = sum(n for outcome, n in sums["outcomes"].items() if outcome not in ("ok", "lost"))
    means: dict[str, float | None] = {}
    for name in owners(sums, scorers):
        total, count, failed = sums["scores"].get(name, (0, 0, 0))
        counted = count + agent_failures - failed
        means[name] = total / counted if counted else None
    return {
        "outcomes": sums["outcomes"],
        "scores": means,
        "scorer_errors": sums["scorer_errors"],
        "cost_usd": sums.get("cost_usd", 0),
        "unpriced": sums.get("unpriced", []),
    }


def _add_spending(sums: Sums, measurements: Measurements) -> None:
    """Count what a trial's agent and scorers spent."""
    for usage in _usages(measurements):
        sums["cost_usd"] = round(sums.get("cost_usd", 0) + known_cost_usd(usage), 12)
        unpriced = {name for name, own in usage.get("models", {}).items() if own["cost_usd"] is None}
        sums["unpriced"] = sorted({*sums.get("unpriced", ()), *unpriced})[:MAX_MODELS]


def _usages(measurements: Measurements) -> list[Usage]:
    usages = measurements["usage"], measurements.get("scorer_usage")
    return [usage for usage in usages if usage and usage["llm_calls"]]
