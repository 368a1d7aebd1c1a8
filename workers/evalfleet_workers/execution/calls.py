"""Calling a user's function, sync or async, under a deadline."""

import asyncio
import contextvars
import inspect
import math
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from opentelemetry import context as trace_context

from evalfleet._runtime.wait_clock import CONTEXT_KEY, WaitClock
from evalfleet_workers.execution.threads import Threads

_CANCEL_GRACE_S = 0.5
_RECHECK_S = 0.01


class Called(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False
    waited_s: float = 0
    """How long it waited for rate-limit permits, which counts toward neither its deadline nor its latency."""
    started_ns: int = 0
    ended_ns: int = 0


class Call:
    """One call, in a context of its own whose trace context is `scope`. Its deadline runs from `begin`."""

    def __init__(
        self, fn: Callable[[], Any], timeout_s: float, scope: trace_context.Context | None, clock: WaitClock
    ) -> None:
        self.fn = fn
        self.timeout_s = timeout_s
        self.clock = clock
        self.context = contextvars.copy_context()
        self.context.run(trace_context.attach, trace_context.set_value(CONTEXT_KEY, clock, scope))
        self._deadline = math.inf
        self._started_ns = 0

    def begin(self) -> None:
        self._deadline, self._started_ns = time.monotonic() + self.timeout_s, time.time_ns()

    def left_s(self) -> float:
        return self._deadline + self.clock.waited_s() - time.monotonic()

    def end(self, value: Any = None, error: BaseException | None = None, stopped: bool = False) -> Called:
        self.clock.close()
        waited_s = self.clock.waited_s()
        # Code that blocks the loop returns late instead of being cancelled.
        if stopped or time.monotonic() > self._deadline + waited_s:
            return Called(None, None, True, waited_s, self._started_ns, time.time_ns())
        return Called(value, error, False, waited_s, self._started_ns, time.time_ns())


class _Series:
    """Calls that are made one after another, while the loop watches the deadline of whichever is running."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.current = calls[0]
        self.made: list[Called] = []
        self.awaitable: Any = None
        """What the current call returned on its thread, if that has yet to be awaited."""
        self.over = False
        self.lock = threading.Lock()
        self.loop = asyncio.get_running_loop()
        self._woken: asyncio.Future[None] | None = None
        self.current.begin()

    async def wait(self) -> None:
        while not self.over and (left_s := self.current.left_s()) > 0:
            self._woken = self.loop.create_future()
            timer = self.loop.call_later(max(left_s, _RECHECK_S), self.wake)
            try:
                await self._woken
            finally:
                timer.cancel()

    def wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    def enter(self, value: Any, error: BaseException | None) -> None:
        """The current call has ended. The next begins only if this one gave a value in time."""
        self.made.append(called := self.current.end(value, error))
        if called.timed_out or error is not None or len(self.made) == len(self.calls):
            self.over = True
        else:
            self.current = self.calls[len(self.made)]
            self.current.begin()

    def stop(self) -> bool:
        """True if that gives up on the current call."""
        with self.lock:
            running, self.over = not self.over, True
        return running


class Caller:
    """Async functions run on the running loop, and sync ones on threads."""

    def __init__(self) -> None:
        self.abandoned = False
        """Whether code that we have given up on may still be running."""
        self.wait_listener: Callable[[], Callable[[bool], None] | None] = lambda: None
        """Asked for each call, for who should hear when it starts and stops waiting for permits."""
        self._threads = Threads()
        self._returned: deque[_Series] = deque()
        self._loop_told = False
        self._pid = os.getpid()

    def prepare(self, fn: Callable[[], Any], timeout_s: float, scope: trace_context.Context | None) -> Call:
        return Call(fn, timeout_s, scope, WaitClock(self.wait_listener()))

    async def make(self, calls: Sequence[Call], is_async: bool) -> list[Called]:
        """Make the first call, and as many of the next as can follow it on one thread. Gives how each ended."""
        series = _Series(calls)
        if is_async:
            return [await self._on_loop(series, series.current.fn)]
        try:
            self._threads.submit(partial(self._work, series))
        except RuntimeError as error:
            series.stop()
            return [calls[0].end(error=error)]
        try:
            await series.wait()
        finally:
            if series.stop():
                self.abandoned = True
                series.made.append(series.current.end(stopped=True))
        if series.awaitable is not None:
            series.over = False
            series.made.append(await self._on_loop(series, lambda: series.awaitable))
        return series.made

    def close(self, then: Callable[[], None]) -> None:
        """Call `then` once every thread has ended: before returning, unless one was abandoned."""

        def wait() -> None:
            self._threads.join()
            then()

        if self.abandoned:
            threading.Thread(target=wait, daemon=True).start()
        else:
            wait()

    async def _on_loop(self, series: _Series, fn: Callable[[], Any]) -> Called:
        call = series.current
        task = series.loop.create_task(self._await(series, fn), context=call.context)
        try:
            await series.wait()
        finally:
            if stopped := not task.done():
                call.clock.close()
                task.cancel()
                await asyncio.wait([task], timeout=_CANCEL_GRACE_S)
                self.abandoned |= not task.done()
        return call.end(stopped=True) if stopped else task.result()

    async def _await(self, series: _Series, fn: Callable[[], Any]) -> Called:
        # Everything is caught, because a SystemExit that leaves a task stops the loop.
        try:
            value, error = fn(), None
            if inspect.isawaitable(value):
                value = await value
        except BaseException as raised:
            value, error = None, raised
        self._end_if_forked(error)
        series.over = True
        series.wake()
        return series.current.end(value, error)

    def _work(self, series: _Series) -> None:
        while not series.over:
            call = series.current
            try:
                value, error = call.context.run(call.fn), None
                awaitable = inspect.isawaitable(value)
            except BaseException as raised:
                value, error, awaitable = None, raised, False
            self._end_if_forked(error)
            with series.lock:
                if series.over:
                    return
                if awaitable:
                    series.awaitable, series.over = value, True
                else:
                    series.enter(value, error)
                if series.over:
                    break
        self._hand_back(series)

    def _hand_back(self, series: _Series) -> None:
        """Waking the loop takes a system call, so one serves all that return before it has its turn."""
        self._returned.append(series)
        if not self._loop_told:
            self._loop_told = True
            with suppress(RuntimeError):  # The loop has closed.
                series.loop.call_soon_threadsafe(self._wake_returned)

    def _wake_returned(self) -> None:
        self._loop_told = False
        while self._returned:
            self._returned.popleft().wake()

    def _end_if_forked(self, error: BaseException | None) -> None:
        """A child that the user's code forked ends when that code does, and never goes on as a second runner."""
        if os.getpid() == self._pid:
            return
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            os._exit(error.code or 0)
        if error is not None:
            traceback.print_exception(error)
        os._exit(0 if error is None else 1)
