"""The cost cap, and what superseded attempts spent."""

import pytest

from evalfleet_core.traces.paid import Paid
from tests.support.driver import Driver

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

DOLLAR = {"input_tokens": 10, "output_tokens": 0, "llm_calls": 1, "tool_calls": 0, "cost_usd": 1.0}


def dollars(count):
    return Paid(count, 10 * count, 0, count, 0)


class Spender(Driver):
    """Each attempt's agent costs a dollar, and so do its scorers."""

    reported = 0
    """How much of that each attempt has paid and reported before its commit, itself or through an earlier one."""

    def __init__(self, registry, cases, max_cost_usd):
        super().__init__(registry, cases)
        self.resume(max_cost_usd)
        self.dispatch()

    def resume(self, max_cost_usd):
        me = {"driver": "caller", "driver_id": self.worker_id, "concurrency": None, "dead_driver_id": None}
        self.registry.resume(self.id, me | {"max_cost_usd": max_cost_usd})

    def report(self, attempt, serial, count, parts=()):
        self._sync(progress=[attempt | {"serial": serial, "paid": dollars(count), "parts": parts}])

    def _sync(self, **parts):
        for commit in parts.get("commits", ()):
            commit["marks"] |= {"usage": DOLLAR, "scorer_usage": DOLLAR}
            commit |= {"paid": dollars(2 - self.reported), "accounted": dollars(2)}
        return super()._sync(**parts)


def test_the_commit_that_reaches_the_cap_pauses_and_the_last_one_lifts_the_pause(registry):
    driver = Spender(registry, cases=3, max_cost_usd=2)
    first, second = driver.claim("c0"), driver.claim("c1")
    driver.commit(first)
    assert "--max-cost 2" in driver.show()["paused"]
    assert (driver.claim("c2"), driver.dispatch()) == (None, [])

    driver.resume(4)
    driver.dispatch()
    third = driver.claim("c2")
    driver.commit(second)
    assert "--max-cost 4" in driver.show()["paused"]
    driver.commit(third)
    assert driver.show()["paused"] is None


def test_a_superseded_attempt_counts_once_apart_from_the_results_and_toward_the_cap(registry):
    driver = Spender(registry, cases=2, max_cost_usd=4)
    first = driver.claim("c0")
    driver.release(first)
    driver.dispatch()
    second = driver.claim("c0")

    fates = [driver.commit(attempt) for attempt in (second, second, first, first)]

    assert fates == ["stored", "repeated", "discarded", "discarded"]
    shown = driver.show()
    assert [shown["summary"][key]["cost_usd"] for key in ("usage", "scorer_usage", "superseded_usage")] == [
        1,
        1,
        2,
    ]
    assert "--max-cost 4" in shown["paused"]


def test_a_pause_that_was_asked_for_is_not_lifted_whatever_it_says(registry):
    driver = Spender(registry, cases=1, max_cost_usd=100)
    attempt = driver.claim("c0")
    registry.pause(driver.id, "The cost has reached --max-cost 100.")
    driver.commit(attempt)
    assert driver.show()["paused"]


def test_reports_count_once_as_they_come_and_what_no_result_accounts_for_is_superseded(registry):
    driver = Spender(registry, cases=2, max_cost_usd=100)
    first = driver.claim("c0")
    for serial in (1, 1, 2, 1, 2):
        driver.report(first, serial, serial, [f"[{serial}]"])
    assert driver.show()["tally"]["cost_usd"] == 3

    driver.release(first)
    assert driver.show()["summary"]["superseded_usage"]["cost_usd"] == 3
    driver.dispatch()
    second = first | {"trace_id": "second"}
    [grant] = driver._sync(claims=[second])["grants"]
    assert grant["recorded"] == ["[1]", "[2]"]

    driver.reported = 2
    driver.commit(second)
    for _ in range(2):
        driver.report(first, 3, 4)
    shown = driver.show()
    assert shown["tally"]["cost_usd"] == 7
    assert shown["summary"]["superseded_usage"]["cost_usd"] == 5
