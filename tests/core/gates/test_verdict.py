"""The verdict, from plain documents."""

import pytest

from evalfleet_core.analysis.summary import summarize
from evalfleet_core.base.errors import InputError
from evalfleet_core.gates.thresholds import allowed_errors, check_thresholds
from evalfleet_core.gates.verdict import NO_PREVIOUS, judge_comparison, judge_experiment, with_verdict
from evalfleet_core.traces.model_calls import no_usage


def summary(errors=0, trials=10):
    """Each trial takes 2 s, and is right unless it is an error."""
    right = {"outcome": "ok", "scores": {"right": 1.0}, "scorer_errors": {}, "duration_s": 2.0}
    rows = [right | {"outcome": "error", "scores": {}}] * errors + [right] * (trials - errors)
    return summarize(
        [(str(n), row | {"usage": no_usage()}) for n, row in enumerate(rows)], {"right": "right"}
    )


def experiment(errors=0, trials=10, status="completed", max_errors="0", **gates):
    plan = {"max_errors": max_errors, "gates": gates}
    return {"status": status, "plan": plan, "summary": summary(errors, trials), "progress": {"total": trials}}


def comparison(verdict="pass", reasons=(), status="completed"):
    sides = {"baseline": {"status": status}, "candidate": {"status": "completed"}}
    return {"verdict": verdict, "reasons": list(reasons), "warnings": ["Mind."], **sides}


def test_max_errors_is_a_count_or_an_exact_share():
    given = ["0", "7", "29%", "0.5%", ".5%", "100%", "100.000%"]
    assert [allowed_errors(max_errors, 100) for max_errors in given] == [0, 7, 29, 0, 0, 100, 100]
    assert allowed_errors("0.07%", 10_000) == 7
    for max_errors in ("", "-1", "1.5", "101%", "100.001%", "nan%", "%", "1.%", "1e3", "²"):
        with pytest.raises(InputError, match="--max-errors"):
            allowed_errors(max_errors, 100)


@pytest.mark.parametrize(
    ("errors", "trials", "max_errors", "reasons"),
    [
        (1, 10, "10%", []),
        (1, 10, "9.9%", ["Gate failed with 1 error, over --max-errors 9.9% (0 trials)."]),
        (2, 20, "1", ["Gate failed with 2 errors, over --max-errors 1."]),
    ],
)
def test_errors_are_counted_by_trial(errors, trials, max_errors, reasons):
    verdict = judge_experiment(experiment(errors, trials, max_errors=max_errors), None)
    assert (verdict.passed, verdict.reasons) == (not reasons, reasons)


@pytest.mark.parametrize("status", ["running", "failed"])
def test_only_a_completed_experiment_is_judged(status):
    verdict = judge_experiment(experiment(1, status=status, min_scores={"typo": 1}), None)
    assert (verdict.passed, verdict.thresholds, verdict.misconfigured) == (None, [], False)


def test_an_outside_harness_pins_no_gate_and_may_have_no_error():
    assert [judge_experiment(experiment(n) | {"plan": None}, None).passed for n in (0, 1)] == [True, False]


def test_every_missed_gate_is_counted_and_named():
    gated = experiment(1, baseline="b", min_scores={"right": 0.95}, max_p90_latency_s=2, max_total_cost_usd=9)
    compared = comparison("error", ["Too many errors."])
    verdict = judge_experiment(gated, compared)
    assert (verdict.passed, verdict.gates_missed, verdict.warnings) == (False, 4, ["Mind."])
    assert verdict.reasons == [
        "Too many errors.",
        "right is 0.900, and must be at least 0.95.",
        "Total cost is unknown, and must be at most $9.",
    ]
    assert compared["reasons"] == ["Too many errors."]


def test_a_first_run_passes_with_a_warning_and_a_regression_alone_fails():
    first = judge_experiment(experiment(baseline=None), None)
    assert (first.passed, first.warnings) == (True, [NO_PREVIOUS])
    assert judge_experiment(experiment(baseline="b"), comparison()).passed
    assert judge_experiment(experiment(baseline="b"), comparison("regression", ["Fell."])).passed is False


def test_a_threshold_on_an_unknown_score_never_passes():
    verdict = judge_experiment(experiment(min_scores={"rihgt": 0}), None)
    assert (verdict.passed, verdict.misconfigured) == (False, True)
    [reason] = verdict.reasons
    assert "'rihgt', which is not a score" in reason
    with pytest.raises(InputError, match="rihgt"):
        judge_comparison(comparison(), summary(), {"min_scores": {"rihgt": 0}})


@pytest.mark.parametrize(
    ("compared", "ceiling_s", "passed", "word"),
    [
        (comparison(), 2, True, "pass"),
        (comparison(), 1, False, "regression"),
        (comparison("error", ["Lacks a case."]), 1, False, "error"),
        (comparison("error", ["Not finished."], status="running"), 1, None, "error"),
    ],
)
def test_a_comparison_counts_the_candidates_thresholds(compared, ceiling_s, passed, word):
    verdict = judge_comparison(compared, summary(), {"max_p90_latency_s": ceiling_s})
    document = with_verdict(compared, verdict)
    assert (verdict.passed, document["verdict"]) == (passed, word)
    assert len(document["gates"]) == (passed is not None)
    assert len(document["reasons"]) == len(compared["reasons"]) + (passed is False)


@pytest.mark.parametrize(
    ("agent", "judge", "outcome"),
    [(0.1, 0.2, (0.3, True)), (0.2, 0.2, (0.4, False)), (0.1, None, (None, False))],
)
def test_the_cost_threshold_counts_scorers_and_is_not_passed_by_an_unknown_cost(agent, judge, outcome):
    summary = {
        "percentiles": {"duration_s": None},
        "usage": {"llm_calls": 1, "cost_usd": agent},
        "scorer_usage": {"llm_calls": 1, "cost_usd": judge},
    }
    [threshold] = check_thresholds(summary, {"max_total_cost_usd": 0.3})
    assert (threshold["value"], threshold["passed"]) == outcome
