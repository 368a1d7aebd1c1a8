"""The order, the boundary and the looks, as plain functions."""

import pytest

from evalfleet_core.analysis.scores import ScoreSpec
from evalfleet_core.analysis.summary import summarize
from evalfleet_core.gates.findings import CaseSide, FindingsBuilder
from evalfleet_core.gates.stopping import looks
from evalfleet_core.gates.stopping.boundary import critical_z
from evalfleet_core.gates.stopping.order import Order
from evalfleet_core.gates.verdict import Against
from evalfleet_core.traces.model_calls import no_usage

SCORES = {"right": ScoreSpec("right")}
SAMPLE, TOTAL = 500, 6000


def test_the_order_is_fixed_by_its_seed_and_knows_its_first_trials():
    order = Order(cases=7, trials=3, seed=1)
    numbers = order.numbers(range(21))
    assert sorted(numbers) == list(range(21)) and [n % 3 for n in numbers] == [0] * 7 + [1] * 7 + [2] * 7
    assert numbers == Order(7, 3, 1).numbers(range(21)) != Order(7, 3, 2).numbers(range(21))
    for count in range(22):
        assert order.among_first(count, range(4, 17)) == {n for n in numbers[:count] if 4 <= n < 17}


@pytest.mark.parametrize(("count", "published"), [(1, 1.960), (2, 2.178), (5, 2.413), (10, 2.555)])
def test_the_boundary_is_pococks(count, published):
    assert critical_z(0.025, tuple(range(1, count + 1))) == pytest.approx(published, abs=0.005)


def test_a_run_without_a_baseline_or_with_few_cases_has_no_looks_and_keeps_its_whole_budget():
    gates = {"stop_early": 0.02, "baseline": "before"}
    assert looks.first(gates | {"baseline": None}, 2000, 3) is looks.first(gates, 29, 100) is None
    assert looks.final_gates(gates, None) == gates
    assert looks.final_gates(gates | {"alarm_share": 0.5}, looks.first(gates, 2000, 3))["alarm_share"] == 0.15


def trial(value=1.0, outcome="ok", duration_s=1.0):
    usage = no_usage() | {"llm_calls": 1, "cost_usd": 0.01}
    marks = {"outcome": outcome, "scores": {"right": value}, "scorer_errors": {}, "error": None}
    return marks | {"duration_s": duration_s, "usage": usage}


def reason(odd=(), max_errors="0", **gates):
    """Why the first look stops a run whose trials all pass but the `odd` ones, against a perfect baseline."""
    trials = [*odd, *[trial()] * (SAMPLE - len(odd))]
    builder = FindingsBuilder(SCORES, SCORES)
    for number, one in enumerate(trials):
        builder.add(str(number), CaseSide([trial()], None), CaseSide([one], None))
    gates = {"baseline": "before", "stop_early": 0.1} | gates
    sample = {
        "experiment_id": "tonight",
        "name": "nightly",
        "plan": {"trials": 3, "gates": gates, "max_errors": max_errors},
        "summary": summarize(enumerate(trials), SCORES),
        "progress": {"done": SAMPLE, "total": TOTAL},
    }
    cases = {kind: {"count": 0, "items": []} for kind in ("missing", "added", "changed")} | {"paired": SAMPLE}
    against = Against(sample, SCORES, SCORES, cases, builder.scores, {}, {})
    after = looks.take({"until": SAMPLE, "ruled_out": []}, sample, against, trials)
    assert after["until"] == (SAMPLE if "stopped" in after else 2 * SAMPLE)
    return after["stopped"]["reason"] if "stopped" in after else None


def test_a_sample_in_which_nothing_moved_rules_out_only_what_it_would_have_seen():
    assert reason(stop_early=0.02) == "ruled_out"
    assert reason(stop_early=0.005) is None


def test_a_regression_is_certain_only_beyond_the_tolerance():
    assert reason([trial(0)] * 30) == "regression"
    assert reason([trial(0)] * 30, tolerance=0.05, stop_early=0.3) is None
    assert reason([trial(0)] * 20, tolerance=0.05, stop_early=0.3) == "ruled_out"
    assert reason([trial(0)] * 100, tolerance=0.05) == "regression"


@pytest.mark.parametrize(
    ("odd", "terms", "settled"),
    [
        ([], {"per_case": True}, False),
        ([], {"min_scores": {"right": 0.9}}, True),
        ([], {"min_scores": {"right": 0.995}}, False),
        ([], {"min_scores": {"rarely_given": 0.5}}, False),
        ([], {"max_scores": {"right": 0.5}}, True),
        ([], {"max_total_cost_usd": 61}, True),
        ([], {"max_total_cost_usd": 59}, False),
        ([], {"max_total_cost_usd": 4}, True),
        ([trial(duration_s=9)] * 10, {"max_p90_latency_s": 5}, True),
        ([trial(duration_s=9)] * 45, {"max_p90_latency_s": 5}, False),
        ([trial(duration_s=9)] * 200, {"max_p90_latency_s": 5}, True),
        ([trial(outcome="error")], {}, True),
        ([trial(outcome="error")], {"max_errors": "10"}, False),
        ([trial(outcome="error")], {"max_errors": "5%"}, True),
        ([trial(None)] * 5, {}, True),
        ([trial(None)] * 45, {}, False),
    ],
)
def test_the_run_goes_on_until_every_other_gate_is_settled(odd, terms, settled):
    assert reason(odd, **terms) == ("ruled_out" if settled else None)
