"""When a worker asks the broker for more."""

from types import SimpleNamespace

import pytest

from evalfleet_workers.broker import consumers


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(consumers, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def acknowledged_early(ahead, running):
    """Of that many tasks that run at once. Each is acknowledged exactly once."""
    acknowledged, seen = [], []

    def start(left):
        if left:
            ahead.run(lambda: start(left - 1), lambda: acknowledged.append(left))
        else:
            seen.extend(acknowledged)

    start(running)
    assert sorted(acknowledged) == list(range(1, running + 1))
    return len(seen)


@pytest.mark.parametrize(("slots", "spare"), [(4, 0), (16, 2), (32, 4)])
def test_tasks_are_taken_ahead_only_while_they_are_short(clock, slots, spare):
    ahead = consumers.Lookahead(slots)
    assert acknowledged_early(ahead, 16) == 0
    assert acknowledged_early(ahead, 16) == acknowledged_early(ahead, 16) == spare
    ahead.run(lambda: setattr(clock, "now", 2), lambda: None)
    assert acknowledged_early(ahead, 16) == 0
    assert acknowledged_early(ahead, 16) == spare


def test_long_tasks_that_end_together_are_not_mistaken_for_short_ones(clock):
    ahead = consumers.Lookahead(32)

    def start(left):
        if left:
            ahead.run(lambda: start(left - 1), lambda: None)
        else:
            clock.now += 2

    start(32)
    assert acknowledged_early(ahead, 32) == 0
