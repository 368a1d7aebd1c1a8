"""Provisional failures in the store, with the fleet's part played one request at a time."""

import pytest

from evalfleet_core.model.working import WIRE_VERSION
from tests.support.driver import Driver


class Played(Driver):
    """An experiment of the standing fleet. `on(worker)` chooses who makes the next requests."""

    def __init__(self, registry, workers, **new):
        super().__init__(registry, driver="fleet", driver_id="fleet", **new)
        for worker in workers:
            self.on(worker).offer(8)
        self.sent = [case_id for case_id, _ in self.dispatch()]

    def on(self, worker):
        self.worker_id = f"{worker} of {self.id}"
        return self

    def offer(self, slots):
        beat = {"worker_id": self.worker_id, "wire_version": WIRE_VERSION, "version": "", "standing": True}
        self.registry.heartbeat(beat | {"slots": slots, "idle_slots": 0, "trace_ids": [], "finalizing": []})

    def dispatch(self):
        return [trial[:2] for trial in self.registry.dispatch(self.id, "fleet")["trials"]]

    def run(self, worker, case_id, outcome):
        return self.on(worker).commit(self.claim(case_id), outcome=outcome)

    def outcomes(self):
        return {result["case_id"]: (result["outcome"], result["attempts"]) for result in self.results()}


@pytest.fixture
def fleet_run(registry):
    played = Played(registry, "ab", cases=30)
    yield played
    registry.end(played.id, {"reason": "The test is over.", "case_ids": []})
    for worker in "ab":
        played.on(worker).offer(0)


def make_a_suspect(played):
    for n in range(10):
        played.run("a", f"c{n}", "ok")
    for n in range(10, 16):
        played.run("b", f"c{n}", "error")
    return [case_id for case_id, _ in played.dispatch()]


def test_a_held_failure_can_be_sent_again_and_is_stored_once_its_worker_goes_on_to_succeed(fleet_run):
    attempt = fleet_run.on("a").claim("c0")
    assert [fleet_run.commit(attempt, outcome="error") for _ in range(2)] == ["stored", "repeated"]
    assert (fleet_run.dispatch(), fleet_run.results()) == ([], [])

    for n in range(1, 8):
        fleet_run.run("a", f"c{n}", "ok")
    fleet_run.dispatch()

    first = fleet_run.results()[0]
    assert (first["case_id"], first["outcome"], first["trace_id"]) == ("c0", "error", attempt["trace_id"])


def test_failures_that_pass_on_a_second_run_anywhere_still_stand(fleet_run):
    checks = make_a_suspect(fleet_run)
    assert [one["kind"] for one in fleet_run.show()["excluded_workers"]] == ["suspect"]
    for worker in "ab":
        assert len(checks) == 5
        assert {fleet_run.run(worker, case_id, "ok") for case_id in checks} == {"discarded"}
        checks = [case_id for case_id, _ in fleet_run.dispatch()]

    assert (checks, fleet_run.show()["excluded_workers"]) == ([], [])
    assert [fleet_run.outcomes()[f"c{n}"] for n in range(10, 16)] == [("error", 1)] * 6


def test_an_embedded_run_that_takes_over_stores_what_was_provisional(fleet_run, registry):
    make_a_suspect(fleet_run)
    takeover = {"driver": "embedded", "driver_id": "laptop", "concurrency": None, "dead_driver_id": "fleet"}
    registry.resume(fleet_run.id, takeover)
    registry.dispatch(fleet_run.id, "laptop")
    assert fleet_run.show()["tally"]["outcomes"] == {"ok": 10, "error": 6}


def test_the_other_trials_of_a_case_that_crashed_are_granted_to_run_alone(registry):
    driver = Driver(registry, cases=2, trials=2)
    driver.dispatch()
    driver.commit(driver.claim("c0"), outcome="crashed")
    claims = [
        {"experiment_id": driver.id, "case_id": id_, "trial": 1, "trace_id": id_} for id_ in ("c0", "c1")
    ]
    assert [grant.get("alone") for grant in driver._sync(claims=claims)["grants"]] == [True, None]
