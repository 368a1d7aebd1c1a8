"""The looks at a run that may stop early, as a pure function of the first trials in its order.

No trial past a look is sent until it is taken. So what a look sees does not depend on which trials were slow.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NotRequired, TypedDict

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.gates import thresholds
from evalfleet_core.gates.regression import ALPHA, DRIFT_ALPHA, MIN_PAIRS, Pairs, exceeds
from evalfleet_core.gates.significance import t_test
from evalfleet_core.gates.stopping.boundary import critical_z, tail
from evalfleet_core.gates.stopping.other_gates import are_settled
from evalfleet_core.gates.verdict import Against, Judgement, judge, pinned_gates
from evalfleet_core.model.experiments import Experiment, Gates
from evalfleet_core.model.results import Measurements
from evalfleet_core.model.summary import StoppedEarly

PARTS = 12
"""A look follows each of this many equal parts of a run, but the last."""
FALSE_ALARMS = 0.035
"""What the looks spend of a night's 5%."""
SHARE_AT_THE_END = 0.3
"""What that leaves to the usual tests, for a run that no look stops."""
MISSES = 0.045
"""How often, at most, the looks rule out a drop that is there."""


class Looks(TypedDict):
    """How far the looks have got."""

    until: int
    """How many trials may have a result for now: up to the next look, or all once the last has stopped nothing."""
    ruled_out: list[str]
    """The tests in which the drop is ruled out, each as `step SCORE` or `drift SCORE`."""
    stopped: NotRequired[StoppedEarly]
    alarm_share: NotRequired[float]
    """At which the look that stopped the run made its tests."""


def planned(total: int) -> tuple[int, ...]:
    """Return after how many trials each look is taken."""
    return tuple(at for part in range(1, PARTS) if (at := total * part // PARTS) >= MIN_PAIRS)


def first(gates: Gates, cases: int, trials: int) -> Looks | None:
    """Return the looks of a run that starts. One without a baseline, or with too few cases to test, has none."""
    points = planned(cases * trials)
    if "stop_early" in gates and gates.get("baseline") and cases >= MIN_PAIRS and points:
        return {"until": points[0], "ruled_out": []}
    return None


def final_gates(gates: Gates, looks: Looks | None) -> Gates:
    """Return the gates of the stored verdict: those of the look that stopped the run, or what the looks have left."""
    if looks is None:
        return gates
    return gates | {"alarm_share": looks.get("alarm_share", SHARE_AT_THE_END * gates.get("alarm_share", 1))}


def take(looks: Looks, sample: Experiment, against: Against | None, trials: Iterable[Measurements]) -> Looks:
    """Look at a run that has a result for exactly its first `until` trials, and stop it or plan the next look.

    `sample` has their summary. `trials` is read only for a limit on cost or latency.
    """
    gates, total = pinned_gates(sample), sample["progress"]["total"]
    points = planned(total)
    later = next((at for at in points if at > looks["until"]), total)
    if against is None or not against.step or any(pairs.count < MIN_PAIRS for pairs in against.step.values()):
        return {"until": later, "ruled_out": looks["ruled_out"]}
    tests, z = dict(_tests(against)), critical_z(MISSES, points)
    rounds = looks["until"] * (sample["plan"]["trials"] if sample["plan"] else 1) / total
    ruled_out = [
        name
        for name, pairs in tests.items()
        if name in looks["ruled_out"] or _rules_out(pairs, gates["stop_early"], z, rounds)
    ]
    share = _alarm_share(gates, points, against)
    judgement = judge(sample, gates | {"alarm_share": share}, against)
    is_certain = _is_certain(judgement, against, gates | {"alarm_share": share}, sample)
    # No sample speaks for each single case.
    is_clear = not (gates.get("per_case") or {"step", "drift"} & {*judgement.verdict["failed"]})
    if (is_certain or (is_clear and len(ruled_out) == len(tests))) and are_settled(
        sample, against, judgement.verdict, trials
    ):
        stopped = _stopped(sample, gates["stop_early"], is_certain)
        return {"until": looks["until"], "ruled_out": ruled_out, "stopped": stopped, "alarm_share": share}
    return {"until": later, "ruled_out": ruled_out}


def _tests(against: Against) -> Iterator[tuple[str, Pairs]]:
    yield from ((f"step {name}", pairs) for name, pairs in against.step.items())
    yield from ((f"drift {name}", pairs) for name, pairs in against.drift.items() if pairs.count)


def _alarm_share(gates: Gates, points: tuple[int, ...], against: Against) -> float:
    """Return the share at which one look makes the usual tests, so that all the looks spend `FALSE_ALARMS`."""
    # The tests are two-sided, and only a drop fails.
    alphas = [ALPHA / 2, DRIFT_ALPHA / 2] if against.drift else [ALPHA / 2]
    share = gates.get("alarm_share", 1) * FALSE_ALARMS / sum(alphas)
    # The strictest test gains least from the looks' overlap, so its factor is safe for all.
    strictest = share * min(alphas) / len(against.step)
    return share * tail(critical_z(strictest, points)) / strictest


def _rules_out(pairs: Pairs, drop: float, z: float, rounds: float) -> bool:
    """Say whether the sample is `z` standard errors better than a true drop of that size would leave it.

    The error is the one that such a drop would have: at worst, the part that was not seen is trials failing outright.
    So a sample in which nothing moved does not pass for certain. `rounds` is how often the run has been through its
    cases: past one, every case is in the sample, and its trials average that noise down.
    """
    if not pairs.usable or pairs.count < MIN_PAIRS or (unseen := drop - pairs.drop) <= 0:
        return False
    whole = pairs.scale.width if math.isfinite(pairs.scale.width) else max(pairs.step, drop)
    fewest, more = divmod(max(1.0, rounds), 1)
    added = unseen * whole * ((1 - more) / fewest + more / (fewest + 1))
    return unseen > z * math.sqrt((pairs.stderr or 0) ** 2 + added / pairs.count)


def _is_certain(judgement: Judgement, against: Against, gates: Gates, sample: Experiment) -> bool:
    """Say whether a score has regressed, and by more than the tolerance beyond doubt."""
    plan, tolerance = sample["plan"], gates.get("tolerance", 0)
    has_whole_cases = plan is not None and plan["trials"] == 1
    if gates.get("per_case") and has_whole_cases and "step" in judgement.verdict["failed"]:
        return True

    def beyond_doubt(scores: Mapping[str, Pairs], name: str, alpha: float) -> bool:
        pairs = scores[name]
        if not (tolerance and pairs.stderr):
            return True
        p_value = t_test((pairs.drop - tolerance) / pairs.stderr, pairs.count - 1)
        return p_value < alpha * gates["alarm_share"] / len(scores)

    return any(
        (p_value := row["adjusted_p_value"]) is not None
        and p_value < alpha
        and exceeds(scores[name].drop, tolerance)
        and beyond_doubt(scores, name, alpha)
        for rows, scores, alpha in (
            (judgement.step, against.step, ALPHA),
            (judgement.drift, against.drift, DRIFT_ALPHA),
        )
        for name, row in rows.items()
    )


def _stopped(sample: Experiment, drop: float, is_certain: bool) -> StoppedEarly:
    done, total = sample["progress"]["done"], sample["progress"]["total"]
    cost_usd = thresholds.total_cost_usd(summary_of(sample))
    return {
        "reason": "regression" if is_certain else "ruled_out",
        "drop": drop,
        "trials": done,
        "saved_trials": total - done,
        "saved_cost_usd": None if cost_usd is None else round(cost_usd / done * (total - done), 9),
    }
