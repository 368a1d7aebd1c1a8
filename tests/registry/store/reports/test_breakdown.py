"""A breakdown is derived while its experiment runs, and stored once it has ended."""

import json

import pytest

from evalfleet_core.base.values import to_json
from evalfleet_core.client.comparisons import fetch_breakdown
from evalfleet_registry.store.experiments import results
from evalfleet_registry.store.reports import breakdown as stored_breakdown
from tests.support.driver import Driver

ODD = "a\0\ud835"
CASES = [
    {"input": "x" * 9000, "expected": None, "metadata": {"kind": ODD}, "tags": ["a"]},
    {"input": "?", "expected": None, "metadata": {"kind": "long", "page": "x" * 9000}, "tags": ["a"]},
    {"input": "?", "expected": None, "metadata": {"kind": "inner", "metadata": {}}, "tags": ["b"]},
    {"tags": ["b"], "metadata": {"kind": "spaced"}, "input": "?", "expected": None},
]


def values(breakdown, key):
    return {own["value"]: own["scores"]["right"]["value"] for own in breakdown["slices"][key]}


@pytest.mark.parametrize("failure", [None, {"reason": "Cancelled.", "case_ids": []}])
def test_an_ended_experiment_is_read_without_its_results(registry, monkeypatch, failure):
    monkeypatch.setattr(stored_breakdown, "_CASES_PER_QUERY", 3)
    monkeypatch.setattr(stored_breakdown, "_BYTES_PER_QUERY", 10_000)
    driver = Driver(registry, cases=0, trials=2, seal=False)
    bodies = [*map(to_json, CASES[:3]), json.dumps(CASES[3])]
    registry.add_cases(driver.id, {"start": 0, "cases": [(f"c{n}", body) for n, body in enumerate(bodies)]})
    registry.seal(driver.id, 4)
    attempts = [driver.claim(*trial) for trial in driver.dispatch()]
    for attempt in attempts[4:]:
        driver.commit(attempt)
    assert values(fetch_breakdown(registry, driver.id), "kind") == {"inner": 1, "spaced": 1}

    for attempt, score in zip(attempts, [1.0, 0.0, 0.0, 0.0], strict=False):
        driver.commit(attempt, score)
    running = fetch_breakdown(registry, driver.id)
    assert values(running, "kind") == {ODD: 0.5, "long": 0, "inner": 1, "spaced": 1}
    assert [case["case_id"] for case in running["flaky"]["cases"]] == ["c0"]

    registry.end(driver.id, failure)
    monkeypatch.delattr(results, "measurements")
    assert fetch_breakdown(registry, driver.id) == running
    assert values(fetch_breakdown(registry, driver.id, "tag"), "tag") == {"a": 0.25, "b": 1}
    assert driver.show()["summary"]["stats"]["right"]["value"] == 0.625


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_an_early_abort_stores_its_figures_too(registry, monkeypatch):
    driver = Driver(registry, cases=21)
    for trial in driver.dispatch()[:20]:
        driver.commit(driver.claim(*trial), outcome="error")
    monkeypatch.delattr(results, "measurements")
    assert (driver.show()["status"], driver.show()["summary"]["errors"]) == ("failed", 20)
    assert [group["trials"] for group in fetch_breakdown(registry, driver.id)["errors"]["groups"]] == [20]
