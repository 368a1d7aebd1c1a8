"""What becomes of an experiment whose workers cannot load it, as plain functions."""

import pytest

from evalfleet_registry.store.health import exclusions
from evalfleet_registry.store.health.exclusions import Wait

LEASE_S = 10


def troubled(**kinds):
    health = {}
    for worker_id, kind in kinds.items():
        exclusions.note_trouble(health, worker_id, {"kind": kind, "reason": "No good."}, 1, 100, LEASE_S)
    return health


def decision(health, done=0, wait=None):
    stop = exclusions.if_none_can_run(health, list(health["load_failures"]), done, wait)
    return "wait" if stop is None else getattr(stop, "kind", "fail")


@pytest.mark.parametrize(
    ("kinds", "done", "wait", "expected"),
    [
        ({"a": "load", "b": "load"}, 0, Wait(None, 101, LEASE_S), "fail"),
        ({"a": "load"}, 0, None, "fail"),
        ({"a": "load"}, 1, None, "no_able_worker"),
        ({"a": "load"}, 1, Wait(None, 699, LEASE_S), "wait"),
        ({"a": "load"}, 1, Wait(None, 701, LEASE_S), "no_able_worker"),
        ({"a": "load"}, 0, Wait(200, 799, LEASE_S), "wait"),
        ({"a": "load"}, 0, Wait(200, 801, LEASE_S), "no_able_worker"),
        ({"a": "load", "b": "environment"}, 0, Wait(None, 101, LEASE_S), "no_able_worker"),
        ({"a": "load", "b": "disk_full"}, 1, Wait(None, 101, LEASE_S), "worker_disk_full"),
        ({"a": "outdated_scorers"}, 1, Wait(100, 101, LEASE_S), "outdated_scorers"),
    ],
)
def test_only_an_eval_that_has_never_loaded_fails(kinds, done, wait, expected):
    assert decision(troubled(**kinds), done, wait) == expected


def test_a_worker_is_excluded_until_its_next_try_and_forgotten_once_it_succeeds():
    health = troubled(a="load")
    assert exclusions.covers(health, ["a"]) and not exclusions.covers(health, ["a", "b"])
    assert not exclusions.retry_if_due(health, "a", 119)
    assert exclusions.retry_if_due(health, "a", 120)
    assert exclusions.listed(health) == []

    exclusions.note_trouble(health, "a", {"kind": "load", "reason": "Again."}, 30, 150, LEASE_S)
    assert health["load_failures"]["a"] == {"kind": "load", "reason": "Again.", "since": 100, "retry_at": 270}
    exclusions.note_loaded(health, "a")
    assert not exclusions.has_had_trouble(health, "a")
