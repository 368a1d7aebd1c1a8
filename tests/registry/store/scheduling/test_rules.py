"""The store's rules: one result a trial, frozen means frozen, and the summary equals a recount."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalfleet import RegistryError
from tests.support.driver import Driver

CANCELLED = {"reason": "Cancelled.", "case_ids": []}


def test_starting_can_be_repeated_and_nothing_is_due_before_every_case_is_stored(registry):
    driver = Driver(registry, seal=False)
    registry.create_experiment(driver.new)
    registry.add_cases(driver.id, driver.batch)
    with pytest.raises(RegistryError, match="should have 4 cases"):
        registry.seal(driver.id, 4)
    assert driver.dispatch() == []
    with pytest.raises(RegistryError, match="cannot be completed"):
        registry.end(driver.id, None)

    registry.seal(driver.id, 3)
    assert driver.dispatch() == [("c0", 0), ("c1", 0), ("c2", 0)]
    assert len(list(registry.experiments())) == 1


def test_a_superseded_attempt_is_discarded_with_its_trace(registry):
    driver = Driver(registry, cases=1)
    driver.dispatch()
    first = driver.claim("c0")
    driver.release(first)
    driver.dispatch()
    second = driver.claim("c0")

    fates = [driver.commit(first, 0.0), driver.commit(second, 1.0), driver.commit(second, 0.0)]

    assert fates == ["discarded", "stored", "repeated"]
    assert [(r["scores"], r["attempts"]) for r in driver.results()] == [({"right": 1.0}, 1)]
    assert list(registry.traces(driver.id, [first["trace_id"], second["trace_id"]])) == [second["trace_id"]]


def test_racing_requests_send_and_grant_each_trial_once(registry):
    driver = Driver(registry, cases=10)
    with ThreadPoolExecutor(6) as threads:
        sent = [trial for due in threads.map(lambda _: driver.dispatch(), range(6)) for trial in due]
        attempts = list(filter(None, threads.map(lambda trial: driver.claim(*trial), sorted(sent * 4))))
        fates = Counter(threads.map(driver.commit, [attempt for attempt in attempts for _ in range(3)]))

    assert (len(sent), len(attempts), fates) == (10, 10, {"stored": 10, "repeated": 20})
    assert driver.show()["progress"] == {"done": 10, "total": 10}


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_another_workspace_sees_nothing(registry):
    driver = Driver(registry)
    other = registry.using(workspace_id="workspace_other")

    assert list(other.experiments()) == []
    for call in (
        other.experiment,
        lambda id_: list(other.results(id_)),
        lambda id_: other.end(id_, CANCELLED),
    ):
        with pytest.raises(RegistryError) as refused:
            call(driver.id)
        assert refused.value.status == 404


@pytest.mark.parametrize(
    ("database_url", "seeds"), [("sqlite", (0, 1)), ("postgres", (2, 3))], indirect=["database_url"]
)
def test_any_order_of_requests_keeps_the_rules(registry, seeds):
    for seed in seeds:
        play(Driver(registry, cases=4, trials=2), random.Random(seed), cancel=seed % 2 == 1)


def play(driver, chance, cancel):
    trials = [(f"c{n}", trial) for n in range(4) for trial in range(2)]
    attempts, stored = [], {}

    def commit(attempt):
        score, outcome = chance.choice([0.0, 0.5, 1.0, None]), chance.choice(["ok", "ok", "ok", "error"])
        if driver.commit(attempt, score, outcome) == "stored":
            assert (attempt["case_id"], attempt["trial"]) not in stored
            stored[attempt["case_id"], attempt["trial"]] = score if outcome == "ok" else 0.0

    while len(stored) < (5 if cancel else 8):
        step = chance.choice(["dispatch", "claim", "claim", "claim", "commit", "commit", "release"])
        if step == "dispatch":
            driver.dispatch()
        elif step == "claim":
            attempts += filter(None, [driver.claim(*chance.choice([t for t in trials if t not in stored]))])
        elif attempts:
            (commit if step == "commit" else driver.release)(chance.choice(attempts[-4:]))
        if chance.random() < 0.05:
            for attempt in attempts:
                driver.release(attempt)

    ended, results = driver.registry.end(driver.id, CANCELLED if cancel else None), driver.results()
    assert [(r["case_id"], r["trial"]) for r in results] == sorted(stored)
    by_case = [[v for (c, _), v in stored.items() if c == f"c{n}" and v is not None] for n in range(4)]
    means = [sum(values) / len(values) for values in by_case if values]
    assert ended["summary"]["stats"]["right"]["value"] == pytest.approx(sum(means) / len(means))
    assert ended["summary"]["outcomes"] == Counter(r["outcome"] for r in results)

    assert driver.dispatch() == []
    assert not any(driver.claim(*trial) for trial in trials)
    assert all(driver.commit(attempt) != "stored" for attempt in attempts)
    driver.registry.end(driver.id, None if cancel else CANCELLED)
    with pytest.raises(RegistryError, match="can no longer change"):
        driver.registry.pause(driver.id, "Too late.")
    assert (driver.show(), driver.results()) == (ended, results)
