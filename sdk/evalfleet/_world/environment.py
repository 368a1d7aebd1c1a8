"""Holding an eval's `environment` open around one try of a trial."""

import asyncio
import contextvars
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from typing import Any, NamedTuple

from evalfleet._declare.case import Case
from evalfleet_core.base.checks import is_async


class _Ended(NamedTuple):
    """How some of the user's code ended. An exception travels as a value, since a SystemExit would stop the loop."""

    value: Any = None
    error: BaseException | None = None

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


class Environment:
    """One set-up and its tear-down, on one task and one thread, as task groups and database connections require.

    Like a pytest fixture, it is never told how the trial went, so the code after its `yield` always runs.
    """

    def __init__(self, make: Callable[[Case], Any], case: Case) -> None:
        self._make, self._case = make, case
        self._ready: asyncio.Future[_Ended] = asyncio.get_running_loop().create_future()
        self._released = asyncio.Event()
        self._holding: asyncio.Task[_Ended] | None = None
        self._thread = _OwnThread()

    @property
    def is_up(self) -> bool:
        return self._ready.done() and self._ready.result().error is None

    async def set_up(self) -> Any:
        self._holding = asyncio.create_task(self._hold())
        return (await asyncio.shield(self._ready)).result()

    async def tear_down(self) -> None:
        assert self._holding
        self._released.set()
        (await self._holding).result()

    def give_up(self) -> bool:
        """Stop waiting for it, and say whether its code may still be running. A late set-up is torn down at once."""
        self._released.set()
        is_running = self._holding is not None and not self._holding.done()
        if self._holding and is_running:
            self._holding.cancel()
        return (is_running and not self._ready.done()) or self._thread.is_busy

    async def _hold(self) -> _Ended:
        entered, on_loop = ExitStack(), AsyncExitStack()
        try:
            try:
                self._ready.set_result(_Ended(await self._enter(entered, on_loop)))
                await self._released.wait()
            finally:
                closing = self._thread.finish_with(entered.close)
                await on_loop.aclose()
            if closing:
                (await asyncio.wrap_future(closing)).result()
        except BaseException as error:
            if not self._ready.done():
                self._ready.set_result(_Ended(error=error))
            return _Ended(error=error)
        return _Ended()

    async def _enter(self, entered: ExitStack, on_loop: AsyncExitStack) -> Any:
        is_plain = not (is_async(self._make) or inspect.isasyncgenfunction(self._make))
        made = await self._thread.call(self._make, self._case) if is_plain else self._make(self._case)
        if inspect.isawaitable(made) and not isinstance(made, AbstractAsyncContextManager):
            made = await made
        if inspect.isasyncgen(made):
            return await on_loop.enter_async_context(asynccontextmanager(lambda: made)())
        if isinstance(made, AbstractAsyncContextManager):
            return await on_loop.enter_async_context(made)
        if inspect.isgenerator(made):
            return await self._thread.call(entered.enter_context, contextmanager(lambda: made)())
        if isinstance(made, AbstractContextManager):
            return await self._thread.call(entered.enter_context, made)
        return made


class _OwnThread:
    """A thread that starts at its first call. It is a daemon, or the process would wait for a set-up that hangs."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[_Ended]] | None] = queue.SimpleQueue()
        self._last: Future[_Ended] | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    async def call(self, fn: Callable[[Any], Any], argument: Any) -> Any:
        return (await asyncio.wrap_future(self._submit(lambda: fn(argument)))).result()

    def finish_with(self, fn: Callable[[], Any]) -> Future[_Ended] | None:
        """Make this its last call, if it has made any."""
        last = self._last and self._submit(fn)
        self._calls.put(None)
        return last

    def _submit(self, fn: Callable[[], Any]) -> Future[_Ended]:
        if self._last is None:
            serve = contextvars.copy_context().run
            threading.Thread(
                target=serve, args=(self._serve,), name="evalfleet-environment", daemon=True
            ).start()
        future = self._last = Future[_Ended]()
        future.set_running_or_notify_cancel()
        self._calls.put((fn, future))
        return future

    def _serve(self) -> None:
        while call := self._calls.get():
            fn, future = call
            try:
                future.set_result(_Ended(fn()))
            except BaseException as error:
                future.set_result(_Ended(error=error))
