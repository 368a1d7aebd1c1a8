"""A suite's experiments share one window, one limit on concurrency and one cap."""

import pytest

from evalfleet_core.base.errors import RegistryError
from evalfleet_core.base.ids import new_id
from evalfleet_core.base.settings import Settings
from evalfleet_core.client import suites
from evalfleet_core.model.working import WIRE_VERSION
from evalfleet_core.traces.paid import Paid
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_registry.store.db import backup
from evalfleet_registry.store.scheduling import stalls
from evalfleet_registry.store.suites import dispatch
from evalfleet_registry.store.suites.dispatch import FEW_OPEN
from tests.support.driver import Driver

TAKEOVER = {"driver": "fleet", "driver_id": "fleet", "concurrency": None, "dead_driver_id": None}


class Night:
    """A suite on a standing fleet of one worker."""

    def __init__(self, registry, sizes, slots, seal=True, **new):
        self.registry, self.id = registry, new_id("suite")
        suites.create(registry, self.id)
        new |= {"suite_id": self.id, "driver": "fleet", "driver_id": "fleet"}
        self.members = [Driver(registry, cases, **new) for cases in sizes]
        self.ids = [member.id for member in self.members]
        beat = {"worker_id": "standing", "wire_version": WIRE_VERSION, "version": "", "standing": True}
        registry.heartbeat(beat | {"slots": slots, "idle_slots": 0, "trace_ids": [], "finalizing": []})
        if seal:
            suites.seal(registry, self.id)

    def dispatch(self, watched=()):
        """How many trials of each experiment are sent, by its place."""
        self.dues = suites.dispatch(self.registry, self.id, "fleet", 0, None, watched)
        sent = {self.ids.index(due["experiment"]["experiment_id"]): len(due["trials"]) for due in self.dues}
        return {place: trials for place, trials in sent.items() if trials}

    def finish(self, place, *case_ids):
        for case_id in case_ids:
            assert self.members[place].commit(self.members[place].claim(case_id)) == "stored"


def test_nothing_runs_until_all_is_stored(registry):
    night = Night(registry, [2, 2], slots=4, seal=False)
    assert (night.dispatch(), registry.fleet_experiments()) == ({}, [])
    with pytest.raises(RegistryError, match="before all of it was stored"):
        registry.resume(night.ids[0], TAKEOVER)

    suites.seal(registry, night.id)

    assert (night.dispatch(), registry.fleet_experiments()) == (
        {0: 2, 1: 2},
        [(registry.workspace_id, night.id)],
    )


def test_the_next_begins_with_the_last_trial_of_the_one_before(registry):
    night = Night(registry, [100, 100, 100], slots=4)

    assert night.dispatch() == {0: 100, 1: 32}
    assert [due["followed_by"] for due in night.dues] == night.ids[1:]
    night.finish(0, "c0", "c1")
    assert night.dispatch() == {1: 2}


def test_only_a_few_have_trials_out_at_once(registry):
    night = Night(registry, [1] * (FEW_OPEN + 2), slots=16)

    assert night.dispatch() == dict.fromkeys(range(FEW_OPEN), 1)
    night.finish(3, "c0")
    assert night.dispatch() == {FEW_OPEN: 1}


def test_the_next_begins_though_all_that_were_open_fail_during_the_dispatch(registry, monkeypatch):
    night = Night(registry, [1] * (FEW_OPEN + 1), slots=16)
    night.dispatch()

    def fail_them(*_):
        for experiment_id in night.ids[:FEW_OPEN]:
            registry.end(experiment_id, {"reason": "It does not load.", "case_ids": []})

    monkeypatch.setattr(dispatch, "_note_driven", fail_them)
    assert night.dispatch() == {FEW_OPEN: 1}


@pytest.mark.parametrize("slots", [2, 50])
def test_concurrency_covers_the_whole_suite(registry, slots):
    night = Night(registry, [2, 5, 5], slots, concurrency=3)

    assert (night.dispatch(), night.dispatch()) == ({0: 2, 1: 1}, {})
    night.finish(0, "c1")
    assert night.dispatch() == {1: 1}


def test_one_that_is_paused_or_cancelled_makes_way_and_the_driver_sees_it(registry):
    night = Night(registry, [9, 9, 9], slots=8, concurrency=2)
    night.dispatch()

    registry.pause(night.ids[0], "Asked.")
    registry.end(night.ids[1], {"reason": "Cancelled.", "case_ids": []})

    assert night.dispatch(watched=night.ids[:1]) == {2: 2}
    assert [due["experiment"]["paused"] for due in night.dues] == [None, "Asked."]


def test_one_that_waits_for_its_provider_leaves_most_slots_to_the_next(registry, monkeypatch):
    night = Night(registry, [200, 200], slots=16)
    registry.dispatch(night.ids[0], "fleet")
    registry.pause(night.ids[0], "It takes back the trials that were sent.")
    registry.resume(night.ids[0], TAKEOVER)
    waiting = {"kind": "provider", "message": ""}
    monkeypatch.setattr(stalls, "find", lambda row, *_: waiting if row.id == night.ids[0] else None)

    assert night.dispatch() == {0: 4, 1: 140}


def test_a_suite_counts_as_one_beside_another_experiment(registry):
    night = Night(registry, [3] * 10, slots=16)
    other = Driver(registry, 100, driver="fleet", driver_id="fleet")

    assert sum(night.dispatch().values()) == 20
    assert len(registry.dispatch(other.id, "fleet")["trials"]) == 9


def test_the_cap_counts_every_experiment_and_stops_trials_that_are_already_sent(registry):
    night = Night(registry, [1, 200, 5], slots=4, max_cost_usd=1)
    night.dispatch()
    first = night.members[0]
    report = first.claim("c0") | {"serial": 1, "paid": Paid(llm_calls=1, known_cost_usd=1), "parts": []}

    registry.sync(
        {"worker_id": first.worker_id, "progress": [report], "commits": [], "releases": [], "claims": []}
    )

    assert night.members[1].claim("c0") is None
    assert night.dispatch() == {}
    assert {one["pause_kind"] for one in suites.fetch(registry, night.id)["experiments"]} == {"cost_cap"}


def test_a_backup_carries_it(registry, database_url, tmp_path):
    night = Night(registry, [1, 1], slots=4)
    night.dispatch()
    night.finish(0, "c0")
    paused = suites.pause(registry, night.id, "Asked.")
    copy_url = f"sqlite:///{tmp_path / 'copy.db'}"

    backup.back_up(database_url, tmp_path / "night.gz")
    backup.restore(copy_url, tmp_path / "night.gz")

    with connect(Settings(home=tmp_path, database_url=copy_url)) as copy:
        assert suites.fetch(copy, night.id, summary=False) == paused
