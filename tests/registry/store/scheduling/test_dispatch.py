"""Dispatch acts on leases and load failures, on the clock of the store."""

import pytest
from sqlalchemy import Double, bindparam, select

from evalfleet_core.base.settings import Settings
from evalfleet_core.model.working import MAX_ATTEMPTS
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_registry.store.db.database import CLOCKS
from tests.support.driver import Driver


def test_a_lease_lasts_as_long_as_the_setting_says_and_the_last_attempt_is_lost(
    database_url, tmp_path, monkeypatch
):
    clock = [1000.0]
    for dialect in CLOCKS:
        monkeypatch.setitem(
            CLOCKS, dialect, select(bindparam("now", callable_=lambda: clock[0], type_=Double))
        )

    def after(driver, *pauses_s):
        """What is sent while the worker beats, without renewing any lease."""
        sent = []
        for pause_s in pauses_s:
            clock[0] += pause_s
            assert driver.beat()["lease_s"] == 2
            sent += driver.dispatch()
        return sent

    with connect(Settings(tmp_path, database_url=database_url, lease_s=2)) as registry:
        driver = Driver(registry, cases=1)
        driver.dispatch()
        driver.claim("c0")
        assert after(driver, 60, 1, 0.9) == [], "An outage expires no lease."
        assert after(driver, 0.2) == [("c0", 0)]
        for attempt in range(2, MAX_ATTEMPTS + 1):
            driver.claim("c0")
            assert after(driver, 1, 0.9) == []
            assert after(driver, 0.2) == ([("c0", 0)] if attempt < MAX_ATTEMPTS else [])

        assert [(result["outcome"], result["attempts"]) for result in driver.results()] == [
            ("lost", MAX_ATTEMPTS)
        ]
        assert [span["status"] for span in registry.trace(driver.id, "c0")["spans"]] == ["error"]


@pytest.mark.parametrize(
    ("kind", "status"), [("disk_full", "running"), ("environment", "running"), ("load", "failed")]
)
def test_the_kind_of_trouble_decides_between_a_pause_and_a_failure(registry, kind, status):
    driver = Driver(registry)
    driver.dispatch()
    driver.release(driver.claim("c0"), trouble={"kind": kind, "reason": "[Errno 28] No space left on device"})

    assert driver.dispatch() == []
    shown = driver.show()
    assert shown["status"] == status
    assert "No space left" in (shown["paused"] or shown["failure"]["reason"])


@pytest.mark.parametrize("step_s", [-3600, 3600])
def test_a_step_of_the_clock_costs_a_live_worker_nothing_and_spares_no_dead_one(
    database_url, tmp_path, monkeypatch, step_s
):
    clock = [10_000.0]
    for dialect in CLOCKS:
        monkeypatch.setitem(
            CLOCKS, dialect, select(bindparam("now", callable_=lambda: clock[0], type_=Double))
        )

    with connect(Settings(tmp_path, database_url=database_url, lease_s=2)) as registry:
        driver = Driver(registry, cases=2)
        driver.dispatch()
        live, _ = driver.claim("c0"), driver.claim("c1")
        sent = []
        for pause_s in (step_s, 0.9, 0.9, 0.9):
            clock[0] += pause_s
            assert driver.beat([live["trace_id"]])["revoked"] == []
            sent.append(driver.dispatch())

        assert sent == [[], [], [], [("c1", 0)]]
