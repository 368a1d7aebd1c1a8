import json
import random

import pytest
from pytest import approx

from evalfleet_core.analysis.scores import ScoreSpec
from evalfleet_core.analysis.summary import summarize
from evalfleet_core.base.values import to_json
from evalfleet_core.model.scale import Scale

SCORES = {"s": ScoreSpec("s")}


def measured(scores=None, outcome="ok", errors=(), **usage):
    zero = {"input_tokens": 0, "output_tokens": 0, "llm_calls": 0, "tool_calls": 0, "cost_usd": None}
    errors = dict.fromkeys(errors, "boom")
    return {
        "outcome": outcome,
        "scores": scores or {},
        "scorer_errors": errors,
        "usage": zero | usage,
        "duration_s": 1,
    }


def summary(*trials, scores=SCORES):
    return summarize(((str(n), trial) for n, trial in enumerate(trials)), scores)


def stats(cases):
    rows = ((str(n), measured({"s": value})) for n, values in enumerate(cases) for value in values)
    return summarize(rows, SCORES)["stats"]["s"]


def test_a_trial_that_raised_counts_zero_in_the_headline():
    result = summary(*[measured({"s": 1.0})] * 8, measured({"s": 0.0}), measured(outcome="error"))
    assert (result["outcomes"], result["errors"]) == ({"ok": 9, "error": 1}, 1)
    assert result["scores"] == {"s": {"mean": 8 / 9, "count": 9}}
    assert result["stats"]["s"] == {
        "value": 0.8,
        "stderr": approx(0.133, abs=5e-4),
        "ci95": approx([0.49, 0.94], abs=5e-3),
        "scored": 9,
        "failed": 1,
        "skipped": 0,
        "scorer_errors": 0,
        "lost": 0,
        "pass_at_k": {"1": 0.8},
        "pass_hat_k": {"1": 0.8},
    }


def test_each_kind_of_failure_has_its_own_count():
    result = summary(
        measured({"a": 0.0, "b": None}),
        measured({"a": 1.0}, outcome="timeout"),
        measured(outcome="lost"),
        measured(errors=["judge"]),
        measured({"a": 1.0}, errors=["b"]),
        scores=dict.fromkeys("ab", ScoreSpec("judge")),
    )
    keys = ("value", "scored", "failed", "skipped", "scorer_errors", "lost")
    assert [result["stats"]["a"][key] for key in keys] == [2 / 3, 3, 0, 0, 1, 1]
    assert [result["stats"]["b"][key] for key in keys] == [0, 0, 1, 1, 2, 1]
    assert result["errors"] == 4


def test_nothing_scored_gives_no_value():
    for result in (stats([[None], [None]]), stats([])):
        assert (result["value"], result["stderr"], result["ci95"], result["pass_at_k"]) == (
            None,
            None,
            None,
            {},
        )


@pytest.mark.parametrize(("passes", "cases"), [(0, 1), (1, 1), (0, 20), (20, 20), (742, 1319)])
def test_pass_or_fail_cases_get_wilsons_interval(passes, cases):
    from scipy import stats as reference

    wilson = reference.binomtest(passes, cases).proportion_ci(method="wilson")
    assert stats([[float(n < passes)] for n in range(cases)])["ci95"] == approx(list(wilson))


def test_the_interval_covers_clustered_and_continuous_means_without_being_loose():
    rng = random.Random(1)

    def clustered():
        chance = rng.betavariate(1.8, 0.2)
        return [float(rng.random() < chance) for _ in range(4)]

    for draw, truth, widest in [(clustered, 0.9, 0.2), (lambda: [rng.uniform(0.6, 0.8)], 0.7, 0.12)]:
        intervals = [stats([draw() for _ in range(40)])["ci95"] for _ in range(300)]
        assert sum(low <= truth <= high for low, high in intervals) >= 0.93 * 300
        assert sum(high - low for low, high in intervals) / 300 < widest


def test_trials_are_averaged_within_a_case_first():
    from scipy import stats as reference

    result = stats([[1, 1, 0], [0], [0.5, None]])
    assert (result["value"], result["stderr"]) == approx((7 / 18, reference.sem([2 / 3, 0, 0.5])))
    assert result["pass_at_k"] == approx({"1": 2 / 9, "2": 1, "3": 1})
    assert result["pass_hat_k"] == approx({"1": 2 / 9, "2": 1 / 3, "3": 0})


def test_tau_bench_gives_its_published_figures(shared):
    runs = json.loads((shared / "data/tau-bench/gpt-4o-airline.json").read_text())
    result = stats([[run["reward"] for run in runs if run["task_id"] == task] for task in range(50)])
    assert (result["value"], result["stderr"]) == approx((0.42, 0.052216), abs=1e-6)
    assert list(result["pass_hat_k"].values()) == approx([0.42, 0.273333, 0.22, 0.2], abs=1e-6)
    assert list(result["pass_at_k"].values()) == approx([0.42, 0.566667, 0.66, 0.72], abs=1e-6)


def test_scores_on_another_scale_stay_strict_json():
    assert stats([[7], [-3]])["value"] == 2
    assert json.loads(to_json(stats([[1e308], [1e308], [-1e308]])))["scored"] == 3


def test_cost_is_known_only_if_all_spending_is():
    priced, unpriced = measured(llm_calls=1, cost_usd=0.25), measured(llm_calls=1, input_tokens=5)
    assert summary(priced, priced, measured())["usage"]["cost_usd"] == 0.5
    assert summary(measured())["usage"]["cost_usd"] is None
    assert summary(priced, unpriced)["usage"] == measured(llm_calls=2, input_tokens=5)["usage"] | {
        "reused_calls": 0
    }


def on_scale(scale, *values):
    trials = [measured(outcome="error") if value is None else measured({"s": value}) for value in values]
    return summary(*trials, scores={"s": ScoreSpec("s", scale)})["stats"]["s"]


def test_another_range_or_direction_gives_the_usual_figures_mapped_onto_it():
    usual = on_scale(Scale(), 1, 1, 1, 0.5, None)
    stars = on_scale(Scale("lower", 1, 5), 1, 1, 1, 3, None)
    assert stars["value"] == approx(5 - 4 * usual["value"])
    assert stars["ci95"] == approx([5 - 4 * end for end in reversed(usual["ci95"])])
    assert (stars["pass_at_k"], stars["failed"]) == (usual["pass_at_k"], 1)


def test_a_failed_trial_is_left_out_and_counted_where_there_is_no_worst_value():
    edits = on_scale(Scale("lower", 0, float("inf")), 0, 0, 9, None)
    assert (edits["value"], edits["scored"], edits["failed"], edits["ci95"][0]) == (3, 3, 1, 0)
    to_json(edits)
