"""What `Eval.run()` takes, and what its report says."""

import asyncio

import pytest

from evalfleet import Eval, InputError


@pytest.fixture
def shop(monkeypatch, tmp_path):
    monkeypatch.setenv("EVALFLEET_HOME", str(tmp_path))
    cases = [{"id": n, "input": n, "expected": True} for n in range(20)]
    return Eval("shop", data=cases, task=lambda n, case: n >= case.config["wrong"], config={"wrong": 0})


def test_a_run_takes_cases_a_limit_a_config_and_a_baseline(shop):
    whole = shop.run()
    assert (whole.passed, whole.verdict["result"], whole.verdict["baseline"]) == (True, "pass", None)

    some = shop.run(cases=[7, "2"], config={"wrong": 3}, baseline=whole)
    assert [(result["case_id"], result["output"]) for result in some.results] == [("2", False), ("7", True)]
    assert (some.verdict["result"], some.verdict["compared_cases"]) == ("regression", 2)

    first = asyncio.run(shop.arun(limit=3, baseline="previous"))
    assert (first.passed, len(first.results), first.verdict["baseline"]) == (True, 3, whole.experiment_id)


def test_a_failed_assertion_names_the_failing_cases(shop):
    for wrong, named in ((2, "failed 0, 1>"), (20, "failed 0, 1, 2, 3, 4, 5, 6, 7, and more>")):
        report = shop.run(config={"wrong": wrong})
        with pytest.raises(AssertionError, match=named):
            assert report.passed
        assert report.verdict["result"] == "pass"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cases": "7"}, "cases must be a list"),
        ({"cases": []}, "cases is empty"),
        ({"cases": ["nowhere"]}, "nowhere"),
        ({"limit": 0}, "limit"),
        ({"config": {"client": object()}}, "config.*client"),
        ({"baseline": 3}, "baseline must be a report"),
        ({"baseline": "nowhere"}, "No experiment matches"),
    ],
)
def test_a_bad_argument_is_refused(shop, options, message):
    with pytest.raises(InputError, match=message):
        shop.run(**options)
