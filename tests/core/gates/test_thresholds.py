"""The gates that need no baseline."""

import pytest

from evalfleet_core.base.errors import InputError
from evalfleet_core.gates.thresholds import allowed_errors, check_thresholds, describe_threshold, parse_bounds


def test_max_errors_is_a_count_or_an_exact_share():
    given = ["0", "7", "29%", "0.5%", ".5%", "100%", "100.000%"]
    assert [allowed_errors(max_errors, 100) for max_errors in given] == [0, 7, 29, 0, 0, 100, 100]
    assert allowed_errors("0.07%", 10_000) == 7
    for max_errors in ("", "-1", "1.5", "101%", "100.001%", "nan%", "%", "1.%", "1e3", "²"):
        with pytest.raises(InputError, match="--max-errors"):
            allowed_errors(max_errors, 100)


def test_of_several_bounds_on_a_score_the_strictest_holds():
    given = ["a=b=1", "a=b=3", "c=-2"]
    assert parse_bounds("min_score", given) == {"a=b": 3, "c": -2}
    assert parse_bounds("max_score", given) == {"a=b": 1, "c": -2}
    for pair in ("a", "=1", "a=nan", "a=inf", "a=0,5"):
        with pytest.raises(InputError, match="--max-score takes NAME=VALUE"):
            parse_bounds("max_score", [pair])


@pytest.mark.parametrize(
    ("value", "passed", "shown"),
    [(0.1 + 0.2, True, "0.300"), (0.30004, False, "0.30004"), (None, False, "unknown")],
)
def test_a_ceiling_allows_rounding_and_shows_a_near_miss(value, passed, shown):
    summary = {"stats": {"rate": {"value": value}}, "usage": {}, "percentiles": {"duration_s": None}}
    [threshold] = check_thresholds(summary, {"max_scores": {"rate": 0.3}})
    assert (threshold["passed"], describe_threshold(threshold)) == (passed, ("rate", shown, "at most 0.3"))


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
