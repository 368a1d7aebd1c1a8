"""`rate_limit` outside an eval, and the rules of its queue."""

import asyncio
import itertools
import random
import threading
import time

import pytest

from evalfleet import InputError, rate_limit
from evalfleet._runtime.permit_queue import join
from evalfleet_core.quotas.permits import RateLimit, schedule


def test_permits_are_evenly_spaced_unless_a_burst_is_asked_for():
    assert schedule(RateLimit("a", 5, 1), 3, 100, 0)[0] == pytest.approx([100, 100.21, 100.42])
    assert schedule(RateLimit("a", 5, 3), 5, 100, 0)[0] == pytest.approx([100, 100, 100, 100.21, 100.42])


@pytest.mark.parametrize("seed", range(20))
def test_no_second_holds_too_many_even_if_permits_are_used_at_their_last_moment(seed):
    chance = random.Random(seed)
    limit = RateLimit("a", chance.randint(1, 20), chance.choice([1, 1, 4]))
    now, booked_until, used = 0.0, 0.0, []
    for _ in range(100):
        now += chance.choice([0, 0.01, 0.3, 5])
        times, booked_until = schedule(limit, chance.randint(0, 5), now, booked_until)
        used += [due + chance.choice([0, 0.05]) for due in times]
    used.sort()
    most = limit.requests_per_s + limit.burst - 1
    assert all(later - first > 1 - 1e-9 for first, later in zip(used, used[most:], strict=False))


def test_threads_and_tasks_of_one_process_share_a_limit():
    started, entered = time.monotonic(), []

    def on_a_thread():
        with rate_limit("production", requests_per_s=50):
            entered.append(time.monotonic())

    async def in_a_task():
        async with rate_limit("production", requests_per_s=50):
            entered.append(time.monotonic())

    async def both():
        await asyncio.gather(
            *(wait for _ in range(5) for wait in (in_a_task(), asyncio.to_thread(on_a_thread)))
        )

    asyncio.run(both())
    assert len(entered) == 10
    assert all(moment >= started + index / 50 for index, moment in enumerate(sorted(entered)))


def test_permits_that_are_reached_late_do_not_bunch():
    entered = []

    async def enter():
        async with rate_limit("late", requests_per_s=10):
            entered.append(time.monotonic())

    async def blocked_while_they_fall_due():
        tasks = [asyncio.create_task(enter()) for _ in range(4)]
        await asyncio.sleep(0)
        time.sleep(0.6)
        await asyncio.gather(*tasks)

    asyncio.run(blocked_while_they_fall_due())
    assert entered[-1] - entered[0] > 0.2


def test_a_loop_that_is_always_busy_still_gets_permits_and_spaces_them():
    entered = []

    async def enter():
        async with rate_limit("busy", requests_per_s=100):
            entered.append(time.monotonic())

    async def busy():
        tasks = [asyncio.create_task(enter()) for _ in range(3)]
        for _ in range(200):
            if all(task.done() for task in tasks):
                return True
            time.sleep(0.06)
            await asyncio.sleep(0)
        return False

    assert asyncio.run(busy())
    assert all(later - first >= 0.009 for first, later in itertools.pairwise(entered))


def test_a_cancelled_wait_leaves_its_permit_to_the_next():
    asked, queued = [], threading.Event()

    def source(limit, count):
        queued.wait()
        asked.append(count)
        return [time.monotonic()] * count

    first, second = (join(source, RateLimit("a", 0.001, 1), False) for _ in range(2))
    first.cancel()
    queued.set()
    second.result(60)
    assert asked == [1]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"name": ""}, "name"),
        *(
            ({"requests_per_s": rate}, "requests_per_s")
            for rate in (0, -1, "5", True, float("nan"), float("inf"))
        ),
        *(({"burst": burst}, "burst") for burst in (0, 1.5, None)),
    ],
)
def test_bad_arguments_are_refused(arguments, named):
    with pytest.raises(InputError, match=named):
        rate_limit(**{"name": "provider", "requests_per_s": 5} | arguments)
