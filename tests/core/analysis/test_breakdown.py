import random
import statistics

import pytest
from pytest import approx

from evalfleet_core.analysis.breakdown import FiguresBuilder, histogram
from evalfleet_core.analysis.scores import ScoreSpec
from evalfleet_core.analysis.slices import labels
from evalfleet_core.analysis.summary import summarize
from evalfleet_core.base.values import to_json
from evalfleet_core.model.scale import Scale
from evalfleet_core.traces.model_calls import no_usage

SCORES = {"s": ScoreSpec("s")}


def measured(value=None, error=None, **fields):
    outcome = {"outcome": "error", "scores": {}} if error else {"outcome": "ok", "scores": {"s": value}}
    return outcome | {"scorer_errors": {}, "usage": no_usage(), "duration_s": 1, "error": error} | fields


def broken_down(cases, case_of=lambda number: {}, by=None, scores=SCORES):
    rows = [(str(number), trial) for number, trials in enumerate(cases) for trial in trials]
    builder = FiguresBuilder(scores, by)
    builder.add(rows, lambda case_id: labels(case_of(int(case_id))))
    summary, breakdown = builder.figures()
    assert summary == summarize(rows, scores)
    to_json(breakdown)
    return breakdown


def test_a_slice_has_the_statistics_of_its_own_cases():
    rng = random.Random(1)
    values = [[float(rng.random() < 0.7) for _ in range(3)] for _ in range(200)]
    slices = broken_down(
        [map(measured, trials) for trials in values],
        lambda n: {"tags": ["all", "all", *["odd"] * (n % 2)], "metadata": {"level": n % 4 * 5}},
    )["slices"]
    assert [(own["value"], own["cases"]) for own in slices["tag"]] == [("all", 200), ("odd", 100)]
    assert [own["value"] for own in slices["level"]] == ["0", "5", "10", "15"]
    means = [sum(trials) / 3 for trials in values[1::4]]
    alone = summarize([(str(n), measured(mean)) for n, mean in enumerate(means)], SCORES)["stats"]["s"]
    assert slices["level"][1]["scores"]["s"] == {
        "value": approx(sum(means) / 50),
        "stderr": approx(statistics.stdev(means) / 50**0.5),
        "ci95": approx(alone["ci95"]),
        "cases": 50,
    }


@pytest.mark.parametrize("cases", [40, 300])
def test_keys_that_would_not_group_cases_are_left_out_unless_asked_for(cases):
    def case_of(n):
        return {"metadata": {"ticket": n, "note": "x" * 500, "raw": {"a": 1}, "vip": n < 5, "gap": None}}

    found = broken_down([[measured(1.0)]] * cases, case_of)
    assert {key: [own["value"] for own in slices] for key, slices in found["slices"].items()} == {
        "vip": ["false", "true"]
    }
    assert found["unsliced"].keys() == {"ticket", "note", "raw"}
    assert len(broken_down([[measured(1.0)]] * cases, case_of, by="ticket")["slices"]["ticket"]) == cases


def test_slices_are_bounded_and_those_kept_are_whole():
    found = broken_down(
        [[measured(1.0)]] * 500, lambda n: {"tags": ["all", f"t{n}"], "metadata": {f"k{n}": 1}}
    )
    assert (len(found["slices"]), len(found["slices"]["tag"])) == (51, 100)
    assert found["slices"]["tag"][0]["cases"] == 500
    assert "first 100" in found["unsliced"]["tag"]


def test_a_cases_labels_are_its_own_tags_and_metadata():
    decoy = {"input": 1, "metadata": {"wrong": 1}, "tags": ["wrong"]}
    assert labels({"input": decoy, "metadata": {"a": 1}, "tags": ["b"]}) == (("tag", "b"), ("a", "1"))


def test_a_case_is_flaky_when_some_counted_trials_pass_and_some_do_not():
    steady = [[measured(1.0)] * 2, [measured(0.0), measured(0.5)], [measured(1.0), measured(None)]]
    steady.append([measured(1.0), measured(error="gone", outcome="lost")])
    flaky = broken_down([*steady, *[[measured(1.0), measured(error="E: x")]] * 150])["flaky"]
    assert (flaky["count"], flaky["by_score"], len(flaky["cases"])) == (150, {"s": 150}, 100)
    assert flaky["cases"][0] == {"case_id": "4", "scores": {"s": {"passed": 1, "trials": 2}}}


def test_a_common_cause_is_found_after_thousands_of_rare_ones():
    words = ("".join(chr(97 + int(digit)) for digit in str(n)) for n in range(5000))
    rare = [[measured(error=f"KeyError: {word}")] for word in words]
    common = [[measured(error=f"ValueError: no order A-{n}")] * 2 for n in range(30)]
    judged = [[measured(scorer_errors={"s": f"Timeout: after {n} s"})] for n in range(7)]
    errors = broken_down(rare + common + judged)["errors"]
    first, second = errors["groups"][:2]
    assert (first["cause"], first["trials"]) == ("error: ValueError: no order …", 60)
    assert first["examples"] == [{"case_id": str(n)} for n in range(5000, 5005)]
    assert (second["kind"], second["scorer"], second["trials"]) == ("scorer_error", "s", 7)
    assert (len(errors["groups"]), errors["others"]) == (20, 4982)


@pytest.mark.parametrize("spread", [0, 0.1, 1, 3])
def test_a_histogram_holds_every_value_in_its_bin(spread):
    rng = random.Random(2)
    values = [rng.lognormvariate(0, spread) for _ in range(500)]
    zero, *bins = histogram({0: 3} | {value: values.count(value) for value in values})
    assert zero == {"low": 0, "high": 0, "count": 3}
    assert len(bins) < 24 and sum(own["count"] for own in bins) == 500
    assert all(own["count"] == sum(own["low"] <= value < own["high"] for value in values) for own in bins)


def test_cost_has_no_histogram_when_some_of_it_is_unknown():
    priced, unpriced = (
        measured(1.0, usage=no_usage() | {"llm_calls": 1, "cost_usd": c}) for c in (0.02, None)
    )
    assert [
        own["count"] for own in broken_down([[priced, priced, measured(1.0)]])["histograms"]["cost_usd"]
    ] == [1, 2]
    assert broken_down([[priced, unpriced]])["histograms"]["cost_usd"] == []


def test_slices_and_flaky_cases_follow_the_scale():
    cases = [[measured(2), measured(2)], [measured(2), measured(4)], [measured(3), measured(error="boom")]]
    scores = {"s": ScoreSpec("s", Scale("lower", 2, 6))}
    found = broken_down(cases, lambda n: {"tags": ["all"]}, scores=scores)
    assert [case["case_id"] for case in found["flaky"]["cases"]] == ["1"]
    own = found["slices"]["tag"][0]["scores"]["s"]
    assert own["value"] == approx((2 + 3 + 4.5) / 3)
    assert 2 <= own["ci95"][0] < own["value"] < own["ci95"][1] <= 6
