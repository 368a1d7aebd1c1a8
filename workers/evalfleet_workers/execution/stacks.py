"""Where a user's code is, as its deadline passes."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile
from types import FrameType
from typing import Any

from evalfleet._boundary.origin import module_of
from evalfleet_core.base.values import user_stack

_CALLERS = ("evalfleet_workers.execution.calls", "asyncio.events")
_MAX_TASKS = 10
_LOOK_EVERY_S = 0.25


def of_thread(thread_id: int) -> str | None:
    """Describe the call or the loop's callback that a thread is in, if it is in one."""
    innermost = sys._current_frames().get(thread_id)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    return _described(dropwhile(lambda frame: module_of(frame) not in _CALLERS, reversed(frames)))


@contextmanager
def watching_loop(timeout_s: float, tell: Callable[[str], None]) -> Iterator[None]:
    """Tell, from another thread, what blocks this loop past a deadline. The loop itself cannot."""
    loop_thread, ended = threading.get_ident(), threading.Event()

    def watch() -> None:
        wait_s, told = timeout_s, None
        while not ended.wait(wait_s):
            if (stack := of_thread(loop_thread)) and stack != told:
                tell(told := stack)
            wait_s = _LOOK_EVERY_S

    with suppress(RuntimeError):  # The system has no thread to give.
        threading.Thread(target=watch, name="evalfleet-deadline", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def of_task(task: asyncio.Task[Any]) -> str | None:
    return _described(_suspended(task))


def _suspended(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """Yield the frames in which a task waits, and then those of the first task that they wait for."""
    for _ in range(_MAX_TASKS):
        awaited: Any = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
            yield frame
            awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
        # Before Python 3.14 nothing public says what a task waits for. Without these, the stack ends here.
        waited = getattr(task, "_fut_waiter", None)
        futures = getattr(waited, "_children", [waited])
        if not (tasks := [one for one in futures if isinstance(one, asyncio.Task) and not one.done()]):
            return
        task = tasks[0]


def _described(frames: Iterable[FrameType]) -> str | None:
    lines = ((frame, frame.f_lineno) for frame in frames)
    return user_stack(traceback.StackSummary.extract(lines, lookup_lines=False))
