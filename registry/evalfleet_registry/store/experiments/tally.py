"""An experiment's running figures and bill, so that watching it never reads its results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from evalfleet_core.analysis.scores import ScoreSpec
from evalfleet_core.analysis.usage import MAX_MODELS, usages_in
from evalfleet_core.model.experiments import PinnedScorer, ScorerSpec, Tally
from evalfleet_core.model.results import Measurements, Usage
from evalfleet_core.model.scale import USUAL_SCALE, Scale
from evalfleet_core.model.summary import Summary
from evalfleet_core.traces.model_calls import known_cost_usd
from evalfleet_core.traces.paid import Paid

_REMEMBERED_ATTEMPTS = 200
_ROUNDING_USD = 1e-9
_MAX_OPEN_CASES = 500
"""Past this many, as in a large retry, the oldest is counted as it stands, and its other trials as another case."""


class _OpenCase(TypedDict):
    """A case that has some of its results."""

    done: int
    failed: int
    scores: dict[str, list[float]]
    """By name: the values' total, their count, and how many of them were of failed trials."""


class _Repeats(TypedDict):
    """What it takes to average a case's trials first, as the headline does."""

    trials: int
    worst: dict[str, float | None]
    """By scorer, what a failed trial counts as."""
    open: dict[str, _OpenCase]
    failed: int
    """How many closed cases had a trial that the agent failed."""


class Sums(TypedDict):
    """The stored totals from which a `Tally` is made. The optional ones are absent until a model is called."""

    outcomes: dict[str, int]
    scorer_errors: int
    errors: NotRequired[int]
    """Trials with a failed outcome or a scorer's error. The first release did not count them."""
    owners: dict[str, str]
    """The scorer behind each score name seen so far."""
    scores: dict[str, list[float]]
    """By name: the total of the closed cases' means, their count, and how many of them had a failed trial."""
    repeats: NotRequired[_Repeats]
    """Absent where each case has one trial, which opens and closes it."""
    cost_usd: NotRequired[float]
    carried_usd: NotRequired[float]
    """The part of the cost that its source paid. The first release did not count it."""
    unpriced: NotRequired[list[str]]
    paused_for: NotRequired[list[str]]
    """The models whose unknown price has paused the experiment."""
    superseded: NotRequired[dict[str, Any]]
    superseded_attempts: NotRequired[list[str]]


class Spending(NamedTuple):
    """What was paid for no result, under a name by which a repeat is known. That starts with the attempt's trace id."""

    name: str
    paid: Paid


def empty(trials: int = 1, scorers: Iterable[ScorerSpec] = ()) -> Sums:
    sums: Sums = {"outcomes": {}, "scorer_errors": 0, "owners": {}, "scores": {}}
    if trials > 1:
        worst = {scorer["name"]: Scale.of(scorer).worst for scorer in scorers}
        sums["repeats"] = {"trials": trials, "worst": worst, "open": {}, "failed": 0}
    return sums


def add(sums: Sums, case_id: str, measurements: Measurements, score_owners: Mapping[str, str]) -> None:
    outcome = measurements["outcome"]
    sums["errors"] = errors(sums) + (outcome != "ok" or bool(measurements["scorer_errors"]))
    sums["outcomes"][outcome] = sums["outcomes"].get(outcome, 0) + 1
    sums["scorer_errors"] += bool(measurements["scorer_errors"])
    _add_spending(sums, _usages(measurements))
    sums["owners"].update(score_owners)
    for name in measurements["scores"]:
        sums["owners"].setdefault(name, name)
    if (repeats := sums.get("repeats")) is None:
        return _add_values(sums["scores"], measurements["scores"], outcome != "ok")
    case = repeats["open"].setdefault(case_id, {"done": 0, "failed": 0, "scores": {}})
    case["done"] += 1
    case["failed"] += outcome not in ("ok", "lost")
    _add_values(case["scores"], measurements["scores"], outcome != "ok")
    if case["done"] == repeats["trials"] or len(repeats["open"]) > _MAX_OPEN_CASES:
        case = repeats["open"].pop(
            case_id if case["done"] == repeats["trials"] else next(iter(repeats["open"]))
        )
        repeats["failed"] += bool(case["failed"])
        _close(sums["scores"], case, sums["owners"], repeats)


def errors(sums: Sums) -> int:
    """Count the trials that `--max-errors` counts."""
    if "errors" in sums:
        return sums["errors"]
    done = sum(sums["outcomes"].values())
    return min(done, done - sums["outcomes"].get("ok", 0) + sums["scorer_errors"])


def _add_values(totals: dict[str, list[float]], values: Mapping[str, float | None], failed: bool) -> None:
    for name, value in values.items():
        if value is not None:
            total, count, of_failed = totals.get(name, (0, 0, 0))
            totals[name] = [total + value, count + 1, of_failed + failed]


def _close(
    totals: dict[str, list[float]], case: _OpenCase, owners: Mapping[str, str], repeats: _Repeats
) -> None:
    means = {
        name: _mean(own, case["failed"], repeats["worst"].get(owners[name], USUAL_SCALE.worst))
        for name, own in case["scores"].items()
    }
    _add_values(totals, means, bool(case["failed"]))


def _mean(totals: Sequence[float], failed: int, worst: float | None) -> float | None:
    """Average the values, and the `failed` ones that have none as the worst value, if there is one."""
    total, count, of_failed = totals
    if worst is not None:
        total, count = total + worst * (failed - of_failed), count + failed - of_failed
    return total / count if count else None


def count_provisional(sums: Sums, measurements: Measurements, sign: int) -> None:
    """Count the cost of a failure while it is provisional, or with -1 stop counting it."""
    add_cost(sums, sign * sum(map(_billed_usd, _usages(measurements))))


def add_cost(sums: Sums, cost_usd: float) -> None:
    if cost_usd:
        sums["cost_usd"] = max(0, round(sums.get("cost_usd", 0) + cost_usd, 12))


def add_carried(sums: Sums, usages: Iterable[Usage]) -> None:
    """Note that these parts of its results were paid for by its source."""
    carried_usd = sum(_billed_usd(usage) for usage in usages if usage["llm_calls"])
    sums["carried_usd"] = round(sums.get("carried_usd", 0) + carried_usd, 12)


def add_superseded(sums: Sums, spendings: Iterable[Spending]) -> bool:
    """Count attempts that gave no result, once though a worker repeats them. Say if any was new."""
    counted = sums.get("superseded_attempts", [])
    new = [one for one in spendings if any(one.paid) and one.name not in counted]
    for name, paid in new:
        supersede(sums, paid, not any(known.split()[0] == name.split()[0] for known in counted))
        counted.append(name)
        sums["superseded_attempts"] = counted[-_REMEMBERED_ATTEMPTS:]
    return bool(new)


def supersede(sums: Sums, paid: Paid, attempts: int) -> None:
    """Add to the bill what no result accounts for."""
    if paid.llm_calls <= 0 and paid.known_cost_usd < _ROUNDING_USD:
        return
    add_cost(sums, cost_usd := max(0, paid.known_cost_usd))
    total = sums.setdefault("superseded", {"attempts": 0, "cost_usd": 0.0})
    total["attempts"] += attempts
    for key in ("input_tokens", "output_tokens", "llm_calls"):
        total[key] = total.get(key, 0) + max(0, getattr(paid, key))
    is_known = total["cost_usd"] is not None and paid.unpriced_calls <= 0
    total["cost_usd"] = round(total["cost_usd"] + cost_usd, 12) if is_known else None


def summary(sums: Sums, unfinished: Iterable[Paid] = ()) -> dict[str, Any]:
    """Return the part of a summary that the results cannot give. `unfinished` is what trials that wait have paid."""
    shown: Sums = {**sums, "superseded": dict(sums["superseded"])} if "superseded" in sums else {**sums}
    for paid in unfinished:
        supersede(shown, paid, 1)
    return {"superseded_usage": shown["superseded"]} if "superseded" in shown else {}


def scores(sums: Sums, scorers: Iterable[PinnedScorer]) -> dict[str, ScoreSpec]:
    """Return every score, in the eval's order. A scorer that has given no score stands for itself."""
    ordered: dict[str, ScoreSpec] = {}
    for pinned in scorers:
        spec = ScoreSpec(pinned["name"], Scale.of(pinned), pinned["digest"], pinned["version"])
        names = sorted(name for name, owner in sums["owners"].items() if owner == spec.scorer)
        ordered.update(dict.fromkeys(names or [spec.scorer], spec))
    return ordered | {name: ScoreSpec(owner) for name, owner in sums["owners"].items() if name not in ordered}


def headlines(sums: Sums, scorers: Iterable[PinnedScorer]) -> dict[str, float | None]:
    """Return each score's mean over the cases so far, as a summary of the same results would give it."""
    totals = dict(sums["scores"])
    failed = sum(number for outcome, number in sums["outcomes"].items() if outcome not in ("ok", "lost"))
    if repeats := sums.get("repeats"):
        failed = repeats["failed"] + sum(bool(case["failed"]) for case in repeats["open"].values())
        for case in repeats["open"].values():
            _close(totals, case, sums["owners"], repeats)
    specs = scores(sums, scorers)
    return {
        name: _mean(totals.get(name, (0, 0, 0)), failed, spec.scale.worst) for name, spec in specs.items()
    }


def view(sums: Sums, scorers: Iterable[PinnedScorer], final: Summary | None) -> Tally:
    means = (
        {name: own["value"] for name, own in final["stats"].items()} if final else headlines(sums, scorers)
    )
    return {
        "outcomes": sums["outcomes"],
        "scores": means,
        "scorer_errors": sums["scorer_errors"],
        "cost_usd": sums.get("cost_usd", 0),
        "carried_usd": sums.get("carried_usd", 0),
        "unpriced": sums.get("unpriced", []),
    }


def _add_spending(sums: Sums, usages: Iterable[Usage]) -> None:
    for usage in usages:
        sums["cost_usd"] = round(sums.get("cost_usd", 0) + _billed_usd(usage), 12)
        unpriced = {name for name, own in usage.get("models", {}).items() if own["cost_usd"] is None}
        sums["unpriced"] = sorted({*sums.get("unpriced", ()), *unpriced})[:MAX_MODELS]


def _billed_usd(usage: Usage) -> float:
    return known_cost_usd(usage) - usage.get("reused_cost_usd", 0)


def _usages(measurements: Measurements) -> list[Usage]:
    return [usage for usage in usages_in(measurements) if usage["llm_calls"]]
