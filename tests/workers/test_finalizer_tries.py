"""Nothing has the finalizer launched without end."""

import sqlite3
from contextlib import closing

import pytest

from evalfleet import RegistryError
from evalfleet_core.base.settings import Settings
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_registry.store.scheduling.policy import MAX_FINALIZER_TRIES
from evalfleet_registry.store.traces import rows as traces
from evalfleet_workers import finalizer
from tests.support.driver import Driver

EVAL = """
    import probe
    from evalfleet import Eval

    def agent(name):
        probe.log(name)
        if name == "last":
            probe.wait_at()
        return name

    cases = [{"id": name, "input": name, "expected": name} for name in ("cut", "whole", "odd", "last")]
    echo = Eval("echo", data=cases, task=agent, verify_timeout_s=0)
"""
DAMAGE = "UPDATE traces SET spans = ? WHERE trace_id = (SELECT trace_id FROM results WHERE case_id = ?)"


@pytest.mark.drill
def test_a_trace_that_cannot_be_parsed_is_a_finding(project):
    project.write("echo.py", EVAL)
    run = project.start("run", "echo.py", "--concurrency", 1, "--json")
    run.wait_until(lambda: "last" in project.calls(), "the other trials were committed")
    with closing(sqlite3.connect(project.database, timeout=30)) as store, store:
        store.executemany(DAMAGE, [('[{"span_id": "a', "cut"), ("[1, {}]", "odd")])
    project.open_gate()

    failed = run.wait().expect(3).json

    assert (failed["status"], sorted(failed["failure"]["case_ids"])) == ("failed", ["cut", "odd"])


def test_a_finalizer_that_keeps_failing_pauses_the_run_until_it_is_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(finalizer, "_FAULT_PATIENCE_S", 0)
    with connect(Settings(tmp_path, lease_s=1)) as registry:
        driver = Driver(registry, cases=1)
        driver.commit(driver.claim(*driver.dispatch()[0]))
        with monkeypatch.context() as broken:
            broken.setattr(traces, "read", None)
            for _ in range(MAX_FINALIZER_TRIES):
                with pytest.raises(RegistryError, match="failed with TypeError"):
                    finalizer.verify_shard(registry, driver.id, 0, 1)

        def shards():
            driver.beat()
            return registry.dispatch(driver.id, driver.worker_id)["shards"]

        assert shards() == []
        assert "failed 5 times" in driver.show()["paused"] and "TypeError" in driver.show()["paused"]
        registry.resume(driver.id, {**driver.new, "dead_driver_id": None})
        assert shards() == [[0, 1]]


def test_the_request_after_an_internal_error_is_not_lost(tmp_path, monkeypatch):
    with connect(Settings(tmp_path)) as registry:
        driver, at_once = Driver(registry, cases=1), registry.using(patience_s=0)
        monkeypatch.setattr(traces, "read", None)
        for _ in range(20):
            with pytest.raises(RegistryError, match="failed with TypeError"):
                at_once.traces(driver.id, ["a" * 32])
