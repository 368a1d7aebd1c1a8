"""Calling a user's function, sync or async, under a deadline."""

import asyncio
import contextvars
import inspect
import os
import queue
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from opentelemetry import context as trace_context

from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import Scope, Step, scope
from evalfleet._runtime.trial import CLOCK_KEY, WaitClock, WaitListener, current_trial
from evalfleet_workers.execution import stacks

_CANCEL_GRACE_S = 0.5
_RECHECK_S = 0.01


class Called(NamedTuple):
    """How a call ended."""

    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False
    waited_s: float = 0
    """How long it waited for permits and providers, which counts toward neither its deadline nor its latency."""
    ended_ns: int | None = None
    blocked: str | None = None
    """Why the guard stopped it, whether or not it caught the error."""
    roles_timed_out: bool = False
    """Whether it was the time of its roles that ran out."""
    stack: str | None = None
    """Where it was when it was stopped."""


class _Call:
    """One call, in a context of its own. Its deadline runs from `begin`."""

    def __init__(self, fn: Callable[[], Any], timeout_s: float, clock: WaitClock) -> None:
        self.fn = fn
        self.clock = clock
        self.context = contextvars.copy_context()
        self.context.run(trace_context.attach, trace_context.set_value(CLOCK_KEY, clock))
        self.step = Step()
        self.context.run(scope.set, Scope(self.step))
        self.loop = asyncio.get_running_loop()
        self.began_at = 0.0
        self.thread_id = 0
        self.stack: str | None = None
        self.ended: Called | None = None
        self.gave_awaitable = False
        self._timeout_s = timeout_s
        self._trial = current_trial()
        self._woken: asyncio.Future[None] | None = None

    def begin(self) -> None:
        self.began_at = time.monotonic()

    def outcome(self, value: Any = None, error: BaseException | None = None, stopped: bool = False) -> Called:
        # Code that blocks the loop returns late instead of being cancelled.
        if stopped or (self._left_s() < 0 and not self.gave_awaitable):
            in_roles = self.clock.roles_s() >= self._timeout_s
            waited_s = self.clock.waited_s()
            return Called(timed_out=True, waited_s=waited_s, roles_timed_out=in_roles, stack=self.stack)
        return Called(value, error, False, self.clock.waited_s(), time.time_ns(), self.step.blocked)

    async def wait(self) -> None:
        """Wait until it has ended and `wake` is called, or its time is up."""
        while self.ended is None and (left_s := self._left_s()) > 0:
            self._woken = self.loop.create_future()
            timer = self.loop.call_later(max(left_s, _RECHECK_S), self.wake)
            try:
                await self._woken
            finally:
                timer.cancel()

    def wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    def _left_s(self) -> float:
        left_s = self.began_at + self._timeout_s + self.clock.waited_s() - time.monotonic()
        left_s = min(left_s, self._timeout_s - self.clock.roles_s())
        if left_s <= 0 and self._trial and self._trial.holds:
            guard.hear_from_children()  # They may have been waiting for a provider.
            if uncredited_s := self._trial.holds.take_uncredited_s():
                self.clock.credit(uncredited_s, is_past=True)
                return left_s + uncredited_s
        return left_s


class Caller:
    """The maker of an experiment's calls: async ones on the running loop, and sync ones on threads."""

    def __init__(self) -> None:
        self.abandoned = False
        """Whether code that we have given up on may still be running."""
        self.on_close = ExitStack()
        self._threads = _Threads()
        self._returned: deque[_Call] = deque()
        self._loop_told = False
        self._lock = threading.Lock()
        self._pid = os.getpid()

    async def call(
        self, fns: Sequence[Callable[[], Any]], timeout_s: float, on_loop: bool, listener: WaitListener | None
    ) -> list[Called]:
        """Call the first function, and as many of the next as can follow it on one thread without a failure.

        Each has a deadline of its own. A trip to a thread and back costs more than most scorers do.
        """
        calls = [_Call(fn, timeout_s, WaitClock(listener)) for fn in fns]
        calls[0].begin()
        try:
            await (self._on_loop(calls[0]) if on_loop else self._on_thread(calls))
            for call in calls:
                if call.gave_awaitable and (given := call.ended) and not given.timed_out:
                    call.fn, call.ended, call.gave_awaitable = partial(getattr, given, "value"), None, False
                    await self._on_loop(call)
        finally:
            for call in calls:
                call.clock.close()
        return [call.ended for call in calls if call.ended]

    async def call_own(self, fn: Callable[[], None]) -> None:
        """Call a function of ours on a thread. The loop's own few threads may all be taken by agents."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def work() -> None:
            try:
                done.set_result(contextvars.Context().run(fn))
            except BaseException as error:
                done.set_exception(error)

        try:
            self._threads.submit(work)
        except RuntimeError:  # The system has no thread to give.
            return fn()
        await asyncio.wrap_future(done)

    def close(self, then: Callable[[], None]) -> None:
        """Call `then` once every thread has ended: before returning, unless one was abandoned."""

        def wait() -> None:
            self._threads.join()
            then()

        self.on_close.close()
        if self.abandoned:
            threading.Thread(target=wait, daemon=True).start()
        else:
            wait()

    async def _on_loop(self, call: _Call) -> None:
        task = call.loop.create_task(self._await(call), context=call.context)
        try:
            await call.wait()
        finally:
            if stopped := not task.done():
                call.clock.close()
                call.stack = stacks.of_task(task)
                task.cancel()
                await asyncio.wait([task], timeout=_CANCEL_GRACE_S)
                self.abandoned |= not task.done()
        call.ended = call.outcome(stopped=True) if stopped else task.result()

    async def _await(self, call: _Call) -> Called:
        # Everything is caught, because a SystemExit that leaves a task stops the loop.
        try:
            value, error = call.fn(), None
            if inspect.isawaitable(value):
                call.step.awaited = value
                value = await value
        except BaseException as raised:
            value, error = None, raised
        self._exit_if_forked(error)
        call.wake()
        call.ended = call.outcome(value, error)
        return call.ended

    async def _on_thread(self, calls: list[_Call]) -> None:
        try:
            self._threads.submit(partial(self._work, calls))
        except RuntimeError as error:
            calls[0].ended = calls[0].outcome(error=error)
        try:
            for call in calls:
                with self._lock:
                    began = call.began_at
                if began:
                    await call.wait()
        finally:
            with self._lock:
                for call in calls:
                    if call.began_at and call.ended is None:
                        call.stack = stacks.of_thread(call.thread_id)
                        self.abandoned, call.ended = True, call.outcome(stopped=True)

    def _work(self, calls: list[_Call]) -> None:
        for call, following in zip_longest(calls, calls[1:]):
            if call.ended or not call.began_at:  # It was given up, or the one before it failed.
                break
            call.thread_id = threading.get_ident()
            try:
                value, error = call.context.run(call.fn), None
                call.gave_awaitable = inspect.isawaitable(value)
            except BaseException as raised:
                value, error = None, raised
            self._exit_if_forked(error)
            with self._lock:
                ended = call.ended or call.outcome(value, error)
                if following and error is None and not (ended.timed_out or call.gave_awaitable):
                    following.begin()
                call.ended = ended
        # Waking the loop takes a system call, so one serves all that return before it has its turn.
        self._returned.extend(calls)
        if not self._loop_told:
            self._loop_told = True
            with suppress(RuntimeError):  # The loop has closed.
                calls[0].loop.call_soon_threadsafe(self._wake_returned)

    def _wake_returned(self) -> None:
        self._loop_told = False
        while self._returned:
            self._returned.popleft().wake()

    def _exit_if_forked(self, error: BaseException | None) -> None:
        """End a child that the user's code forked when that code ends, or it would go on as a second runner."""
        if os.getpid() == self._pid:
            return
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            os._exit(error.code or 0)
        if error is not None:
            traceback.print_exception(error)
        os._exit(0 if error is None else 1)


def retain_patches_for_new_tasks(known: set[asyncio.Task[Any]]) -> None:
    """Keep the patches until the loop's other tasks have ended, since a trial may have left any of them behind."""

    def on_done(release: Callable[[], None], _: object) -> None:
        retain_patches_for_new_tasks(known)
        release()

    for task in asyncio.all_tasks() - known:
        known.add(task)
        task.add_done_callback(partial(on_done, patches.retain()))


@patches.once
def retain_patches_for_timers() -> None:
    """Keep the patches for as long as a loop holds a callback that a trial has scheduled on it."""

    def call_at(original: Any, loop: Any, when: float, callback: Any, *args: Any, **options: Any) -> Any:
        if current_trial():
            weakref.finalize(callback := partial(callback), patches.retain())
        return original(loop, when, callback, *args, **options)

    patches.wrap(asyncio.BaseEventLoop, "call_at", call_at)


class _Threads:
    """The threads for users' sync functions, as many as it takes for no work to wait on other work.

    They are daemons, because a timed-out one cannot be stopped and a standard pool would make the process wait
    for it. Only one is woken at a time, and it wakes the next before it sets to work. So a burst of quick
    work is done by one thread, and not by a crowd that contends for the GIL.
    """

    def __init__(self) -> None:
        self._work: deque[Callable[[], None]] = deque()
        self._threads: list[threading.Thread] = []
        self._wake_ups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._waking = False
        self._idle = 0
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], None]) -> None:
        """Queue the work. This raises RuntimeError if it needs a new thread, and the system has none to give."""
        with self._lock:
            self._work.append(work)
            self._wake_one()

    def join(self) -> None:
        """Drop the work that has not begun, and wait for the rest."""
        with self._lock:
            self._work.clear()
        for _ in self._threads:
            self._wake_ups.put(False)
        for thread in self._threads:
            thread.join()

    def _wake_one(self) -> None:
        if self._waking or not self._work:
            return
        if self._idle:
            self._idle -= 1
        else:
            thread = threading.Thread(target=self._serve, name="evalfleet-trial", daemon=True)
            thread.start()
            self._threads.append(thread)
        self._waking = True
        self._wake_ups.put(True)

    def _serve(self) -> None:
        while self._wake_ups.get():
            self._waking = False
            while work := self._take():
                work()

    def _take(self) -> Callable[[], None] | None:
        with self._lock:
            if not self._work:
                self._idle += 1
                return None
            work = self._work.popleft()
            with suppress(RuntimeError):  # The rest waits for a thread that there already is.
                self._wake_one()
            return work
