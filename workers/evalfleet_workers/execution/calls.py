"""Calling a user's function, sync or async, under a deadline."""

import asyncio
import contextvars
import inspect
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from opentelemetry import context as trace_context

from evalfleet._rate_limit_clock import CONTEXT_KEY, WaitClock

_CANCEL_GRACE_S = 0.5
_RECHECK_S = 0.01


class Called(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False
    waited_s: float = 0
    """How long it waited for rate-limit permits, which counts toward neither its deadline nor its latency."""


class Caller:
    """Async functions run on the running loop, and sync ones on threads.

    The threads are daemons of our own, because a timed-out one cannot be stopped and a standard pool would
    make the process wait for it.
    """

    def __init__(self) -> None:
        self.abandoned = False
        """Whether code that we have given up on may still be running."""
        self.wait_listener: Callable[[], Callable[[bool], None] | None] = lambda: None
        """Asked as each call begins for who should hear when it starts and stops waiting for permits."""
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        self._pid = os.getpid()

    async def call(self, fn: Callable[[], Any], is_async: bool, timeout_s: float) -> Called:
        deadline = time.monotonic() + timeout_s
        clock = WaitClock(self.wait_listener())
        task = asyncio.create_task(self._call(fn, is_async, clock))
        try:
            while not task.done() and (left_s := deadline + clock.waited_s() - time.monotonic()) > 0:
                await asyncio.wait([task], timeout=max(left_s, _RECHECK_S))
        finally:
            clock.close()
            stopped = not task.done()
            if stopped:
                task.cancel()
                await asyncio.wait([task], timeout=_CANCEL_GRACE_S)
                self.abandoned |= not (is_async and task.done())
        # Code that blocks the loop returns late instead of being cancelled.
        waited_s = clock.waited_s()
        called = (
            Called(timed_out=True) if stopped or time.monotonic() > deadline + waited_s else task.result()
        )
        return called._replace(waited_s=waited_s) if waited_s else called

    def close(self, then: Callable[[], None]) -> None:
        """Call `then` once every thread has ended: before returning, unless one was abandoned."""

        def wait() -> None:
            for thread in self._threads:
                thread.join()
            then()

        for _ in self._threads:
            self._work.put(None)
        if self.abandoned:
            threading.Thread(target=wait, daemon=True).start()
        else:
            wait()

    async def _call(self, fn: Callable[[], Any], is_async: bool, clock: WaitClock) -> Called:
        trace_context.attach(trace_context.set_value(CONTEXT_KEY, clock))  # It ends with this task.
        # Everything is caught, because a SystemExit that leaves a task stops the loop.
        try:
            called = Called(fn()) if is_async else await self._on_thread(fn)
            if inspect.isawaitable(called.value):
                called = Called(await called.value)
        except BaseException as error:
            called = Called(error=error)
        self._end_if_forked(called.error)
        return called

    def _end_if_forked(self, error: BaseException | None) -> None:
        """A child that the user's code forked ends when that code does, and never goes on as a second runner."""
        if os.getpid() == self._pid:
            return
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            os._exit(error.code or 0)
        if error is not None:
            traceback.print_exception(error)
        os._exit(0 if error is None else 1)

    def _on_thread(self, fn: Callable[[], Any]) -> "asyncio.Future[Called]":
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        future: asyncio.Future[Called] = loop.create_future()

        def answer(called: Called) -> None:
            if not future.done():
                future.set_result(called)

        def work() -> None:
            try:
                called = Called(context.run(fn))
            except BaseException as error:
                called = Called(error=error)
            self._end_if_forked(called.error)
            self._idle.release()
            with suppress(RuntimeError):  # The loop has closed since this call timed out.
                loop.call_soon_threadsafe(answer, called)

        if not self._idle.acquire(blocking=False):
            self._threads.append(threading.Thread(target=self._serve, name="evalfleet-trial", daemon=True))
            self._threads[-1].start()
        self._work.put(work)
        return future

    def _serve(self) -> None:
        for work in iter(self._work.get, None):
            work()
