"""`evalfleet.compare`, and the pairing behind it, on both databases."""

import json

import pytest

import evalfleet
from evalfleet import ContextItem, ContextManifest, Eval, InputError, RegistryError, tool
from evalfleet_core.client.comparisons import fetch_case
from evalfleet_core.client.datasets import Datasets
from evalfleet_registry.store.reports import findings, pairing
from tests.support.driver import Driver

# PostgreSQL's usual collations, SQLite and Python each sort these in another way.
IDS = ["b", "B", "a", "_a", "é", "Z", "a b", "ab", "10", "9", "😀", "\uff5e"]


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path, database_url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVALFLEET_DATABASE_URL", database_url)
    monkeypatch.setattr(pairing, "_TRIALS_PER_QUERY", 5)


@tool
def look_up(order):
    return order


def right(output):
    return output


def run(values, prompt="Be kind.", scores=(right,), inputs=None, **config):
    """`values` has each case's score in each trial. None raises."""

    def agent(_, case):
        value = values[case.id][case.trial]
        look_up("first")
        if value is None:
            raise KeyError(f"order {case.trial + 100}")
        look_up(value)
        return value

    cases = [
        {"id": name, "input": (inputs or {}).get(name, "?"), "tags": ["a" if "a" in name else "other"]}
        for name in values
    ]
    return Eval(
        "shop",
        data=cases,
        task=agent,
        scores=list(scores),
        trials=len(next(iter(values.values()))),
        config=config,
        context_manifest=ContextManifest([ContextItem.from_prompt("system", prompt)]),
    ).run()


def ids(listed):
    return [item["case_id"] for item in listed["items"]]


def test_cases_pair_by_id_with_trials_averaged_and_the_report_says_why(registry, monkeypatch):
    monkeypatch.setattr(findings, "KEPT_FROM_TRIALS", 0)
    before = run({name: [1, 1] for name in IDS} | {"Z": [0, 1]}, llm={"model": "old", "seed": 1})
    moved = {"a": [1, 0, 1], "ab": [None, None, 0], "new": [0, 0, 0]}
    values = {name: [1, 1, 1] for name in reversed(IDS)} | moved
    after = run(values, "Be brief.", inputs={"9": "edited"}, llm={"model": "new", "seed": 1})

    found = evalfleet.compare(before, after, max_errors=2)

    row = found["scores"]["right"]
    assert (found["verdict"], row["rule"], row["pairs"]) == ("regression", "small_sample", 11)
    assert (row["baseline"], row["candidate"]) == pytest.approx((10.5 / 11, (9 + 2 / 3) / 11))
    assert {key: ids(listed) for key, listed in found["cases"].items() if key != "paired"} == {
        "regressed": ["ab", "a"],
        "improved": ["Z"],
        "missing": [],
        "added": ["new"],
        "changed": ["9"],
    }
    assert "Left out 1 case with other content, or other files for a scorer: 9." in found["warnings"]
    worst = found["slices"][0]
    assert (worst["value"], worst["pairs"], worst["delta"]) == ("a", 4, pytest.approx(-1 / 3))
    [group] = found["errors"]["candidate"]["groups"]
    assert (group["trials"], group["examples"]) == (2, [{"case_id": "ab"}])
    assert [(d["kind"], d["name"]) for d in found["differences"] if d["kind"] != "git"] == [
        ("eval", "trials"),
        ("config", "llm.model"),
        ("manifest", "prompt system"),
    ]

    case = fetch_case(registry, "previous", "latest", "a")
    assert (case["baseline"]["output"], case["candidate"]["output"], case["candidate"]["trial"]) == (1, 0, 1)
    assert (case["divergence"]["index"], case["divergence"]["kind"]) == (1, "arguments")
    assert fetch_case(registry, "previous", "latest", "a", trial=0)["divergence"] is None
    assert fetch_case(registry, "previous", "latest", "new")["baseline"] is None
    with pytest.raises(RegistryError, match="no result in either"):
        fetch_case(registry, "previous", "latest", "nowhere")

    reverse = evalfleet.compare(after, before, tolerance=1)
    assert (reverse["verdict"], ids(reverse["cases"]["missing"])) == ("error", ["new"])

    # From here on the pair is not read again, whatever the gate.
    monkeypatch.delattr(pairing, "paired")
    assert evalfleet.compare("previous", after.experiment_id, max_errors=2) == found
    assert evalfleet.compare(before, after, 0.1, max_errors=2)["verdict"] == "pass"
    assert evalfleet.compare(before, after, 0.1, max_errors=2, per_case=True)["verdict"] == "regression"
    assert evalfleet.compare(before, after, 0.1)["verdict"] == "error"


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_score_that_is_gone_null_or_redefined_is_never_quietly_passed():
    values = {"a": [1], "b": [None]}
    kept = {"name": "right", "scorer": lambda output: output >= 1}
    before = run(values, scores=[right, {"name": "gone", "scorer": right}])
    found = evalfleet.compare(before, run(values, scores=[kept]), max_errors="50%")

    assert found["verdict"] == "error"
    # The failed trial must not count as a 0 in a score that the candidate does not have.
    assert (found["scores"]["gone"]["pairs"], found["scores"]["right"]["verdict"]) == (0, "error")
    assert "right cannot be compared: its scorer went from version 1 to 2" in found["reasons"][0]

    unsure = run({"a": [1]}, scores=[lambda output: None])
    assert evalfleet.compare(unsure, unsure)["verdict"] == "error"


def test_a_dataset_case_goes_by_its_alias(registry):
    def run_on(expected, task):
        body = json.dumps({"input": 1, "expected": expected, "metadata": {}, "tags": []})
        Datasets(registry).push("orders", [{"start": 0, "cases": [("eta", body)]}])
        return Eval("shop", dataset="orders", task=task).run()

    before = run_on(1, int)
    fell, found = (evalfleet.compare(before, after) for after in (run_on(1, str), run_on(2, int)))

    for listed in (fell["cases"]["regressed"], found["cases"]["changed"]):
        assert [item["case_alias"] for item in listed["items"]] == ["eta"]
    assert [(d["kind"], d["name"]) for d in found["differences"]] == [("dataset", "revision")]
    assert fetch_case(registry, "previous", "latest", "eta")["candidate"]["expected"] == 2


def test_outside_experiments_compare_and_unfinished_ones_give_no_verdict(registry):
    def upload(scores):
        outside = evalfleet.start_experiment("outside")
        for name, value in scores.items():
            outside.add_result(evalfleet.Case("?", id=name), output=value, scores={"right": value})
        return outside.finalize()

    before, after = upload({"a": 1, "b": 1, "c": 0}), upload({"c": 0, "b": 0, "a": 1})
    found = evalfleet.compare(before, after)
    assert (found["verdict"], ids(found["cases"]["regressed"]), found["warnings"]) == (
        "regression",
        ["b"],
        [],
    )
    assert fetch_case(registry, "previous", "latest", "b")["candidate"]["output"] == 0
    own = evalfleet.compare(before, run({"a": [1], "b": [1], "c": [1]}))
    assert (own["verdict"], ids(own["cases"]["improved"])) == ("pass", ["c"])

    running = Driver(registry)
    assert evalfleet.compare(before, running.id)["reasons"] == [
        f"The candidate, {running.id}, is not finished."
    ]
    registry.end(running.id, {"reason": "Cancelled.", "case_ids": []})
    failed = evalfleet.compare(running.id, before)
    assert (failed["verdict"], failed["scores"], failed.keys()) == ("error", {}, found.keys())
    with pytest.raises(RegistryError, match="no passing run of these cases before"):
        evalfleet.compare("previous", before)
    with pytest.raises(InputError, match="tolerance"):
        evalfleet.compare(before, after, float("nan"))


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_cost_is_compared_per_trial():
    def agent(number):
        evalfleet.record_usage("model", cost_usd=0.5)
        return number

    shop = Eval("shop", data=[{"input": n, "expected": n} for n in range(4)], task=agent)
    found = evalfleet.compare(shop.run(), shop.run(limit=1))
    costs = [
        (found[side]["cost_usd"], found[side]["cost_per_trial_usd"]) for side in ("baseline", "candidate")
    ]
    assert costs == [(2, 0.5), (0.5, 0.5)]
