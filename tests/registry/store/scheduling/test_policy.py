"""Scheduling's decisions, with no store."""

import random

import pytest

from evalfleet_core.model.working import MAX_ATTEMPTS
from evalfleet_registry.store.scheduling import policy
from evalfleet_registry.store.scheduling.policy import Clock, Lease, Room, Worker

BUSY, IDLE = Worker("busy", 4, 0, 100), Worker("idle", 4, 1, 90)


@pytest.mark.parametrize("slots", [1, 4, 16, 500])
def test_a_newcomer_gets_its_share_at_once_and_the_hog_gets_nothing(slots):
    hogged = policy.room(slots=slots, concurrency=None, own=0, rivals=0, rivals_out=0).trials
    newcomer = policy.room(slots=slots, concurrency=None, own=0, rivals=1, rivals_out=hogged)
    hog = policy.room(slots=slots, concurrency=None, own=hogged, rivals=1, rivals_out=newcomer.trials)
    assert newcomer.trials == newcomer.urgent >= slots / 2
    assert hog.trials == 0


def test_a_share_that_one_experiment_cannot_use_goes_to_the_other():
    assert policy.room(slots=16, concurrency=2, own=0, rivals=1, rivals_out=14).trials == 2
    assert policy.room(slots=16, concurrency=None, own=0, rivals=1, rivals_out=2).trials >= 14


@pytest.mark.parametrize("lease_s", [2, 10])
def test_no_lease_expires_until_a_whole_lease_after_an_outage(lease_s):
    clock, settled = Clock(0, 0, lease_s), []
    for leases in (100, 100.5, 100.75, 101, 101.25, 102, 102.5, 103):
        clock = clock.at(leases * lease_s)
        settled.append(clock.settled)
    assert settled == [False, False, False, True, True, False, False, True]


def test_a_dead_workers_trials_go_first_and_past_the_window_unless_concurrency_is_capped():
    due = [Lease(0, "recalled", 0), Lease(1, "once", 0, attempt=1), Lease(2, "twice", 0, attempt=2)]

    def sent(room, concurrency=None):
        return policy.as_sent(policy.to_send_again(due, room, concurrency), room)

    assert sent(Room(0, 0)) == [("twice", 0, True), ("once", 0, True)]
    assert sent(Room(1, 0), concurrency=4) == [("twice", 0, True)]
    assert sent(Room(3, 0))[-1] == ("recalled", 0, False)
    assert sent(Room(3, 3))[-1] == ("recalled", 0, True)


@pytest.mark.parametrize(
    ("state", "trace_id", "free_slots", "answer"),
    [
        ("sent", "new", 1, ("leased", 2)),
        ("sent", "new", 0, ("due", 1)),
        ("sent", "old", 1, ("leased", 1)),
        ("leased", "old", 0, ("leased", 1)),
        ("leased", "new", 1, None),
        ("due", "old", 1, None),
        ("due", "new", 1, None),
    ],
)
def test_only_a_new_claim_on_a_sent_trial_costs_an_attempt(state, trace_id, free_slots, answer):
    lease = policy.answer_claim(Lease(0, "c0", 0, state, 1, "old"), trace_id, free_slots)
    assert (lease and (lease.state, lease.attempt)) == answer


def test_a_task_is_taken_for_lost_only_on_evidence():
    assert policy.undelivered_before([BUSY], 0, 10) < 0
    assert policy.undelivered_before([BUSY, IDLE], 0, 10) == 87
    assert policy.undelivered_before([BUSY, IDLE], 95, 10) == 92
    assert policy.undelivered_before([IDLE], 0, 2) == pytest.approx(89.4)


def test_the_finalizer_is_launched_when_all_is_done_and_no_launch_holds():
    assert policy.finalizer_shards(250, 250, 8, 0, 50) == [(0, 100), (100, 200), (200, 250)]
    assert len(policy.finalizer_shards(10**6, 10**6, 100, 0, 50)) == 16
    for done, workers, expires_at in ((249, 8, 0), (250, 0, 0), (250, 8, 51)):
        assert policy.finalizer_shards(250, done, workers, expires_at, 50) == []


def test_a_spent_cap_or_a_filling_disk_pauses():
    assert policy.cost_pause(2, 2, 1) == ("The cost has reached --max-cost 2.", "cost_cap")
    assert policy.disk_pause("home", 15 << 20).kind == "disk_nearly_full"
    assert not any([policy.cost_pause(1.9, 2, 1), policy.cost_pause(9, None, 1), policy.cost_pause(9, 2, 0)])
    assert policy.disk_pause("home", 16 << 20) is None


def test_a_run_is_aborted_when_its_first_cases_all_fail_alike():
    def trials(count, outcome="error", error="KeyError: 'key'"):
        return [
            (f"c{n // 2}", {"outcome": outcome, "error": error, "scorer_errors": {}}) for n in range(count)
        ]

    assert policy.early_abort(trials(39), 2)["case_ids"] == [f"c{n}" for n in range(20)]
    for first in (
        trials(38),
        trials(38) + trials(1, error="OSError"),
        trials(39, "lost"),
        trials(39, "ok", None),
    ):
        assert policy.early_abort(first, 2) is None


@pytest.mark.parametrize("seed", range(40))
def test_whatever_workers_and_the_broker_lose_each_trial_ends_once_within_its_attempts(seed):
    chance = random.Random(seed)
    total, concurrency, death_rate = (
        chance.randint(1, 300),
        chance.choice([None, 1, 7]),
        chance.choice([0, 0.2, 0.8]),
    )
    leases, ended, next_number = {}, {}, 0

    def holding(*states):
        return [lease for lease in leases.values() if lease.state in states]

    for step in range(20_000):
        slots, rivals, out = (
            chance.choice([0, 4, 16]),
            chance.choice([0, 0, 2]),
            len(holding("sent", "leased")),
        )
        room = policy.room(
            slots=slots, concurrency=concurrency, own=out, rivals=rivals, rivals_out=rivals * 9
        )
        assert room.trials == 0 or out + room.trials <= slots + 128
        assert room.trials or out or not slots, "An experiment with nothing out is never starved."
        again = policy.to_send_again(holding("due"), room, concurrency)
        assert not concurrency or len(again) <= room.trials
        new = [
            Lease(n, f"c{n}", 0)
            for n in range(next_number, min(total, next_number + room.trials - len(again)))
        ]
        next_number += len(new)
        assert all(
            one.urgent for one, lease in zip(policy.as_sent(again, room), again, strict=True) if lease.attempt
        )
        leases |= {lease.number: lease._replace(state="sent") for lease in again + new}

        for lease in holding("sent"):
            free_slots = (concurrency or total) - len(holding("leased"))
            claimed = policy.answer_claim(lease, str(step), free_slots)
            leases[lease.number] = lease._replace(state="due") if chance.random() < 0.1 else claimed
            if claimed.state == "leased":
                assert policy.answer_claim(claimed, str(step), 0) == claimed
                assert policy.answer_claim(claimed, "a duplicate task", 1) is None
            if free_slots <= 0:
                break
        assert len(holding("leased")) <= (concurrency or total)

        for lease in holding("leased"):
            died = chance.random() < death_rate
            if died and not policy.is_lost(lease):
                leases[lease.number] = lease._replace(state="due")
            else:
                assert lease.number not in ended
                ended[leases.pop(lease.number).number] = (died, lease.attempt)
        if shards := policy.finalizer_shards(total, len(ended), slots, 0, 1):
            break

    assert sorted(ended) == [number for shard in shards for number in range(*shard)] == list(range(total))
    assert all(
        attempts == MAX_ATTEMPTS if lost else attempts <= MAX_ATTEMPTS for lost, attempts in ended.values()
    )
