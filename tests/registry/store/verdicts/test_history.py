"""Which run is `previous`, and what it is held against, as `Eval.run()` meets them on both databases."""

import json

import pytest

import evalfleet
from evalfleet import Eval, InputError, RegistryError
from evalfleet_core.client import comparisons
from evalfleet_core.client.datasets import Datasets
from evalfleet_core.model import baselines
from evalfleet_registry.store.reports import findings
from tests.support.driver import Driver

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path, database_url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVALFLEET_DATABASE_URL", database_url)


def right(output):
    return output


def also_right(output):
    return output is True


def run(wrong=0, scorer=right, of=60, **options):
    """Run an agent that gets its first `wrong` cases wrong."""
    cases = [{"id": f"c{n}", "input": n} for n in range(of)]
    scores = [{"name": "right", "scorer": scorer}]
    return Eval("nightly", data=cases, task=lambda number: number >= wrong, scores=scores).run(**options)


def night(wrong=0, **options):
    return run(wrong, baseline="previous", **options)


def test_a_slow_drift_is_red_until_it_is_accepted(registry, monkeypatch):
    monkeypatch.setattr(findings, "KEPT_FROM_TRIALS", 0)
    anchor = [run().experiment_id for _ in range(5)]
    last = night(4)
    drifted = night(8)
    assert (last.verdict["result"], drifted.verdict["failed"]) == ("pass", ["drift"])
    assert drifted.verdict["baseline"] == last.experiment_id
    again = evalfleet.compare("previous", drifted)
    assert (again["drift"]["anchor"], again["reasons"]) == (anchor, drifted.verdict["reasons"])
    assert evalfleet.compare(last, drifted)["verdict"] == "pass"

    accepted = comparisons.accept(registry, drifted.experiment_id)
    assert accepted["verdict"] == drifted.verdict
    after = night(8)
    assert (after.verdict["result"], after.verdict["baseline"]) == ("pass", drifted.experiment_id)


@on_sqlite
def test_accepting_an_old_run_passes_over_the_later_ones(registry):
    old, _ = run(20), run()
    comparisons.accept(registry, old.experiment_id)
    first, second = night(20), night(20)
    assert [one.verdict["baseline"] for one in (first, second)] == [old.experiment_id, first.experiment_id]
    with pytest.raises(RegistryError, match="is not finished, and only a completed run"):
        comparisons.accept(registry, Driver(registry).id)


def test_a_daytime_try_is_no_baseline_for_the_night(monkeypatch):
    monkeypatch.setattr(baselines, "MAX_SAMPLED_CASES", 25)
    nightly = run(config={"commit": "a"})
    cheap = run(config={"commit": "a", "model": "cheap"})
    run(limit=3, config={"commit": "b"})
    assert night(config={"commit": "b"}).verdict["baseline"] == nightly.experiment_id
    assert night(config={"commit": "c", "model": "cheap"}).verdict["baseline"] == cheap.experiment_id


@on_sqlite
def test_a_selection_has_its_own_baseline_and_is_judged_on_its_own_cases():
    run()
    first = night(cases=["c1", "c2"])
    second = night(2, cases=["c1", "c2"])
    assert (first.verdict["result"], first.verdict["compared_cases"]) == ("pass", 2)
    assert (second.verdict["result"], second.verdict["baseline"]) == ("regression", first.experiment_id)


def test_a_datasets_cases_find_the_run_that_has_them(registry):
    body = json.dumps({"input": 1, "expected": 1, "metadata": {}, "tags": []})
    Datasets(registry).push("orders", [{"start": 0, "cases": [(f"c{n}", body) for n in range(20)]}])
    shop = Eval("shop", dataset="orders", task=int)
    whole, few = shop.run(), shop.run(cases=["c1", "c2"])
    assert shop.run(cases=["c2"], baseline="previous").verdict["baseline"] == few.experiment_id
    assert shop.run(baseline="previous").verdict["baseline"] == whole.experiment_id


@on_sqlite
def test_a_baseline_of_one_case_passes_no_broken_agent():
    run(cases=["c59"])
    assert night(59).verdict["failed"] == ["coverage"]


@on_sqlite
def test_a_changed_scorer_starts_the_anchor_afresh_from_the_rescored_baseline(registry):
    for wrong in (0, 0, 0, 0, 0, 4):
        last = run(wrong)
    tonight = night(8, scorer=also_right)
    rescored = registry.experiment(tonight.verdict["baseline"])
    assert (tonight.verdict["result"], rescored["plan"]["source"]["experiment_id"]) == (
        "pass",
        last.experiment_id,
    )
    drifted = night(13, scorer=also_right)
    assert drifted.verdict["failed"] == ["drift"]
    assert evalfleet.compare("previous", drifted)["drift"]["anchor"] == [
        rescored["experiment_id"],
        tonight.experiment_id,
    ]


@on_sqlite
def test_a_baseline_is_rescored_once_however_many_nights_are_red(registry):
    run()
    first, second = (night(30, scorer=also_right).verdict for _ in range(2))
    assert (first["result"], second) == ("regression", first)


@on_sqlite
def test_a_baseline_that_cannot_be_rescored_is_an_error(registry):
    def answer(_):
        return object()

    scores = [{"name": "right", "scorer": lambda output: output is not None}]
    before = Eval("odd", data=[{"input": 1}], task=answer, scores=scores).run()
    scores = [{"name": "right", "scorer": lambda output: bool(output)}]
    verdict = Eval("odd", data=[{"input": 1}], task=answer, scores=scores).run(baseline=before).verdict
    assert (verdict["result"], verdict["failed"]) == ("error", ["scores"])
    assert f"evalfleet rescore {before.experiment_id} " in verdict["reasons"][0]


@on_sqlite
def test_an_unfinished_baseline_is_refused(registry):
    with pytest.raises(InputError, match="is not finished"):
        run(baseline=Driver(registry).id)


def test_an_arm_that_takes_over_from_plain_runs_leaves_other_models_out_of_its_anchor(registry):
    small, large = (night(config={"model": model}).experiment_id for model in ("small", "large"))
    stored = registry.experiment(large)

    def found(**plan):
        request = {
            "reference": "previous",
            "dataset": None,
            "case_ids": ["c0"],
            "plan": stored["plan"] | plan,
        }
        return comparisons.find_baseline(
            registry, request | {key: stored[key] for key in ("name", "config", "scorers")}
        )

    assert found()["anchor"] == [small, large]
    assert found(sweep_keys=["model"]) == {"experiment_id": large, "anchor": [large], "outdated": []}
