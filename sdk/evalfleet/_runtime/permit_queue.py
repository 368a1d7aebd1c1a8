"""A process's queue for rate-limit permits.

A queue reserves only a little ahead, so a process that dies wastes few permits. A permit is good for a short
time, and one that is reached later is thrown away, since using it would bunch it with the next ones.
"""

import _thread
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from evalfleet_core.quotas.permits import MAX_COUNT, SLACK, RateLimit, schedule

_AHEAD_S = 0.25


ReservePermits = Callable[[RateLimit, int], list[float]]
"""A function that reserves that many permits, and gives their times on `time.monotonic()`'s clock."""


def in_this_process(limit: RateLimit, count: int) -> list[float]:
    with _lock:
        times, _booked[limit.name] = schedule(limit, count, time.monotonic(), _booked.get(limit.name, 0))
    return times


def join(reserve: ReservePermits, limit: RateLimit, first: bool) -> Future[float]:
    """Take a place in the queue. Its result is the time until which its permit is good."""
    place: Future[float] = Future()
    with _lock:
        if (queue := _queues.get((reserve, limit))) is None:
            queue = deque()
            # A `threading.Thread` would be made part of the trial that happened to start it.
            _thread.start_new_thread(_serve, (reserve, limit, queue))
            _queues[reserve, limit] = queue
        (queue.appendleft if first else queue.append)(place)
    return place


def may_use(limit: RateLimit, good_until: float) -> bool:
    """Say whether a permit that its holder has just reached is to be used. If not, the holder joins again.

    On a busy event loop every permit is reached late. There the spacing is kept from one use to the next.
    """
    now = time.monotonic()
    is_late = now > good_until
    with _lock:
        was_late, used_late_at = _lateness.get(limit, (False, -math.inf))
        is_usable = (was_late or not is_late) and now - used_late_at >= 1 / limit.requests_per_s
        _lateness[limit] = is_late, now if is_late and is_usable else used_late_at
    return is_usable


def _serve(reserve: ReservePermits, limit: RateLimit, queue: deque[Future[float]]) -> None:
    most = min(MAX_COUNT, max(limit.burst, math.floor(limit.requests_per_s * _AHEAD_S)))
    good_for_s = SLACK * max(1, 1 / limit.requests_per_s)
    while True:
        with _lock:
            while queue and queue[0].cancelled():
                queue.popleft()
            if not queue:
                del _queues[reserve, limit]
                return
        try:
            times = reserve(limit, min(len(queue), most))
        except Exception as error:
            while place := _next(queue):
                place.set_exception(error)
            continue
        for due in times:
            time.sleep(max(0, due - time.monotonic()))
            if time.monotonic() <= due + good_for_s and (place := _next(queue)):
                place.set_result(due + good_for_s)


def _next(queue: deque[Future[float]]) -> Future[float] | None:
    while queue:
        if (place := queue.popleft()).set_running_or_notify_cancel():
            return place
    return None


def _forget_the_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _queues.clear()


_lock = threading.Lock()
_queues: dict[tuple[ReservePermits, RateLimit], deque[Future[float]]] = {}
_booked: dict[str, float] = {}
_lateness: dict[RateLimit, tuple[bool, float]] = {}
"""Whether a limit's last permit was reached late, and when a late one was last used."""
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_forget_the_parent)
