"""The gate's statistics, against SciPy."""

import json
import random

import pytest
from pytest import approx

from evalfleet_core.gates.regression import Pairs, step
from evalfleet_core.gates.significance import holm, sign_test, t_critical, t_test


def paired(values, binary=False):
    pairs = Pairs()
    for baseline, candidate in values:
        pairs.add(baseline, candidate, binary)
    return pairs


def flips(worse, better, same):
    return paired([(1, 0)] * worse + [(0, 1)] * better + [(1, 1)] * same, binary=True)


def gate(pairs, **options):
    rows, reasons = step({"s": pairs}, **options)
    json.dumps(rows, allow_nan=False)
    assert bool(reasons) == (rows["s"]["verdict"] == "regression")
    return rows["s"]


def test_the_sign_test_is_the_exact_binomial_test_at_any_size():
    from scipy import stats as reference

    rng = random.Random(1)
    splits = [(a, b) for a in range(12) for b in range(1, 12)]
    splits += [(n, n + rng.randrange(int(8 * n**0.5))) for n in (50, 1000, 500_000) for _ in range(15)]
    for a, b in splits:
        assert sign_test(a, b) == approx(reference.binomtest(a, a + b).pvalue, rel=1e-7, abs=0)
    assert (sign_test(0, 0), sign_test(0, 10**6)) == (1, 0)


@pytest.mark.parametrize("degrees", [1, 2, 5, 29, 1999, 10**6])
def test_students_t(degrees):
    from scipy import stats as reference

    for t in (0, 1e-9, 0.3, -1, 1.7, 1.96, 4, -12, 30):
        assert t_test(t, degrees) == approx(2 * reference.t.sf(abs(t), degrees), rel=1e-7, abs=0)
    for alpha in (0.05, 0.05 / 3, 0.05 / 1000):
        assert t_critical(alpha, degrees) == approx(reference.t.isf(alpha / 2, degrees), rel=1e-7)


def test_holm_steps_down_and_keeps_the_order():
    raw = {"a": 0.04, "b": 0.01, "c": 0.035, "d": 0.7, "e": 0.6}
    assert holm(raw) == approx({"a": 0.14, "b": 0.05, "c": 0.14, "d": 1, "e": 1})


@pytest.mark.parametrize("cases", [3, 30, 2000])
def test_averaged_cases_get_the_paired_t_test(cases):
    import numpy as np
    from scipy import stats as reference

    baseline, candidate = np.random.default_rng(cases).uniform(0.3, 0.6, (2, cases)).tolist()
    row, expected = (
        gate(paired(zip(baseline, candidate, strict=True))),
        reference.ttest_rel(candidate, baseline),
    )
    assert row["test"] == "paired_t"
    assert (row["baseline"], row["candidate"]) == approx((np.mean(baseline), np.mean(candidate)))
    assert row["stderr"] == approx(reference.sem(np.subtract(candidate, baseline)))
    assert row["p_value"] == approx(expected.pvalue)
    assert row["ci95"] == approx(list(expected.confidence_interval()))


def test_mcnemar_needs_one_pass_or_fail_value_on_each_side():
    assert gate(paired([(1, 0), (1, 1)], binary=True))["test"] == "mcnemar"
    assert gate(paired([(1, 0), (1, 1)]))["test"] == "paired_t"
    assert gate(paired([(1, 0), (1, 0.5)], binary=True))["test"] == "paired_t"


def test_gsm8k_counts_give_the_published_figures():
    row = gate(flips(76, 360, 883))
    assert (row["delta"], row["stderr"]) == approx((0.215315, 0.014684), abs=1e-6)
    assert row["p_value"] == approx(2.891e-45, rel=1e-3, abs=0)
    assert (row["verdict"], gate(flips(360, 76, 883))["verdict"]) == ("pass", "regression")


def test_under_thirty_pairs_any_drop_counts():
    assert [(row["rule"], row["verdict"]) for row in (gate(flips(1, 0, 28)), gate(flips(1, 0, 29)))] == [
        ("small_sample", "regression"),
        ("significance", "pass"),
    ]
    assert gate(flips(1, 0, 0))["verdict"] == "regression"


def test_more_scores_need_stronger_evidence():
    assert gate(flips(6, 0, 94))["verdict"] == "regression"
    rows, reasons = step({"s": flips(6, 0, 94), "other": flips(0, 0, 100)})
    assert (reasons, rows["s"]["adjusted_p_value"]) == ({}, approx(0.0625))


@pytest.mark.parametrize("per_case", [False, True])
@pytest.mark.parametrize("cases", [1, 10, 5000])
def test_a_drop_equal_to_the_tolerance_is_not_beyond_it(cases, per_case):
    pairs = paired([(0.8, 0.7)] * cases)
    assert gate(pairs, tolerance=0.1, per_case=per_case)["verdict"] == "pass"
    assert gate(pairs, tolerance=0.099999, per_case=per_case)["verdict"] == "regression"


def test_rounding_is_no_change():
    row = gate(paired([(0.1 + 0.2, 0.3)] * 40), per_case=True)
    assert (row["verdict"], row["delta"], row["regressed"], row["p_value"]) == ("pass", 0, 0, 1)
    assert gate(paired([(1, 2 / 3), (1 / 3, 2 / 3)]))["verdict"] == "pass"


def test_without_variance_the_signs_decide_and_the_interval_has_width():
    from scipy import stats as reference

    row = gate(paired([(0.8, 0.7), (0.3, 0.2)] * 20))
    assert (row["test"], row["stderr"], row["p_value"]) == ("sign", 0, approx(2**-39, rel=1e-9, abs=0))
    same = gate(flips(0, 0, 100))
    upper = reference.binomtest(0, 100).proportion_ci().high
    assert same["ci95"] == approx([-upper, upper])
    assert 0.06 < same["detectable_drop"] < 0.09


def test_per_case_fails_on_one_case_though_the_mean_rose():
    assert [gate(flips(1, 20, 79), per_case=flag)["verdict"] for flag in (False, True)] == [
        "pass",
        "regression",
    ]


def test_a_million_pairs():
    from scipy import stats as reference

    pairs = flips(50_700, 50_000, 899_300)
    row = gate(pairs)
    assert (row["delta"], row["verdict"]) == (-0.0007, "regression")
    assert row["p_value"] == approx(reference.binomtest(50_000, 100_700).pvalue)
    assert gate(pairs, tolerance=0.0007)["verdict"] == "pass"


@pytest.mark.parametrize(
    "values",
    [[], [(None, None)], [(1, None)], [(None, 1)], [(1, None), (None, 1)], [(1e308, -1e308), (0, 1)]],
)
def test_a_score_without_a_value_passes_no_gate(values):
    assert gate(paired(values), tolerance=1)["verdict"] == "error"


@pytest.mark.parametrize(("trials", "tolerance"), [(1, 0), (3, 0), (3, 0.08)])
def test_the_stated_detectable_drop_is_caught_about_four_times_in_five(trials, tolerance):
    import numpy as np

    rng = np.random.default_rng(trials)

    def night(drop):
        values = rng.binomial(trials, [0.9, 0.9 - drop], (400, 2)) / trials
        return gate(paired(values.tolist(), binary=trials == 1), tolerance=tolerance)

    stated = np.median([night(0)["detectable_drop"] for _ in range(20)])
    assert 0.7 < np.mean([night(stated)["verdict"] == "regression" for _ in range(300)]) < 0.9
