"""An experiment's running figures, so that watching it never reads its results."""

from collections.abc import Iterable, Mapping

from evalfleet_core.model.experiments import PinnedScorer, Tally
from evalfleet_core.model.results import Measurements
from evalfleet_registry.store.experiments import spending


class Sums(spending.Spending):
    """The stored totals from which a `Tally` is made."""

    outcomes: dict[str, int]
    scorer_errors: int
    owners: dict[str, str]
    """The scorer behind each score name seen so far."""
    scores: dict[str, list[float]]
    """By name: the values' total, their count, and how many of them were of failed trials."""


def empty() -> Sums:
    return {"outcomes": {}, "scorer_errors": 0, "owners": {}, "scores": {}}


def add(sums: Sums, measurements: Measurements, score_owners: Mapping[str, str]) -> None:
    outcome = measurements["outcome"]
    sums["outcomes"][outcome] = sums["outcomes"].get(outcome, 0) + 1
    sums["scorer_errors"] += bool(measurements["scorer_errors"])
    spending.add(sums, measurements)
    sums["owners"].update(score_owners)
    for name, value in measurements["scores"].items():
        sums["owners"].setdefault(name, name)
        if value is not None:
            total, count, failed = sums["scores"].get(name, (0, 0, 0))
            sums["scores"][name] = [total + value, count + 1, failed + (outcome != "ok")]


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
