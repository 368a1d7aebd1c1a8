"""A run that may stop early, and the noise floor, against a real registry."""

import pytest

from evalfleet_core.base.errors import RegistryError
from evalfleet_core.client.comparisons import fetch_own_comparison
from evalfleet_workers.finalizer import verify_shard
from tests.support.driver import Driver, played


def stopping(registry, baseline, cases, trials=1, drop=0.1, **gates):
    gates = {"baseline": baseline.id, "stop_early": drop, "order_seed": 3, **gates}
    plan = {"trials": trials, "verify_timeout_s": 0, "cases_digest": "", "code": None, "gates": gates}
    return Driver(registry, cases=cases, trials=trials, plan=plan)


def play(driver, score, key=None):
    """Run what is due until nothing is, ending the trials of each dispatch in the order of `key`."""
    rounds = []
    while due := driver.dispatch():
        rounds.append(due)
        attempts = [driver.claim(*trial) for trial in sorted(due, key=key)]
        for attempt in attempts:
            assert attempt is not attempts[-1] or not driver.dispatch(), "A look waits for its slowest trial."
            value = score(int(attempt["case_id"][1:]))
            driver.commit(attempt, value, "error" if value is None else "ok")
    return rounds


def test_the_stored_result_is_the_same_whether_failures_end_first_or_last(registry):
    baseline, ended = played(registry, [1] * 120), []
    for sign in (1, -1):
        driver = stopping(registry, baseline, 120)
        with pytest.raises(RegistryError, match="cannot be completed"):
            registry.end(driver.id, None)
        rounds = play(
            driver, lambda case: float(case < 90), key=lambda trial, sign=sign: sign * int(trial[0][1:])
        )
        # The played traces have no spans for their scores, so each result that is read back is a fault.
        faults = verify_shard(registry, driver.id, 0, 120)
        assert faults["count"] == sum(map(len, rounds)) and "missing" not in str(faults)
        experiment = registry.end(driver.id, None)
        ended.append((rounds, experiment["summary"], experiment["verdict"]))
    assert ended[0] == ended[1]
    assert experiment["verdict"]["failed"] == ["step"] and experiment["progress"]["done"] < 120


def test_every_case_runs_before_any_repeats_and_an_unsettled_run_ends_whole(registry):
    driver = stopping(registry, played(registry, [1] * 30), 30, trials=2, drop=1e-6)
    sent = [trial for due in play(driver, lambda _: 1) for trial in due]
    assert [trial for _, trial in sent] == [0] * 30 + [1] * 30 and len(set(sent)) == 60
    assert [case_id for case_id, _ in sent[:30]] != [f"c{n}" for n in range(30)]
    experiment = registry.end(driver.id, None)
    assert "stopped_early" not in experiment["summary"] and experiment["verdict"]["warnings"] == []


def test_cases_that_are_gone_count_against_all_the_baselines_and_not_the_sample(registry):
    baseline = played(registry, [1] * 150)
    for cases, failed in ((140, []), (130, ["cases"])):
        driver = stopping(registry, baseline, cases, drop=0.3)
        play(driver, lambda _: 1)
        experiment = registry.end(driver.id, None)
        assert experiment["progress"]["done"] < 50 and experiment["verdict"]["failed"] == failed


def test_a_shuffled_run_still_aborts_when_its_first_cases_all_fail(registry):
    driver = stopping(registry, played(registry, [1] * 40), 40, trials=2)
    for trial in driver.dispatch()[:20]:
        driver.commit(driver.claim(*trial), outcome="error")
    assert "first 20 cases" in driver.show()["failure"]["reason"]


def test_newly_broken_cases_are_listed_before_flaky_ones(registry):
    # By case: flaky, never failed, mended once, and failed only on a night that did not pass.
    played(registry, [1, 1, 0, 1])
    played(registry, [0, 1, 0, 1])
    played(registry, [1, 1, 1, None])
    baseline = played(registry, [1, 1, 1, 1])
    plan = {"trials": 1, "verify_timeout_s": 0, "cases_digest": "", "code": None}
    tonight = played(registry, [0, 0.5, 0, 0], plan=plan | {"gates": {"baseline": baseline.id}})
    listed = fetch_own_comparison(registry, tonight.id)["cases"]["regressed"]["items"]
    assert [(case["case_id"], case["history"]) for case in listed] == [
        ("c2", "newly_broken"),
        ("c3", "newly_broken"),
        ("c1", "newly_broken"),
        ("c0", "flaky"),
    ]
