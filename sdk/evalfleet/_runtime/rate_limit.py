"""`rate_limit`, which spaces an agent's requests."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from evalfleet._runtime import guard
from evalfleet._runtime.trial import current_clock, current_trial
from evalfleet_core.base.checks import check_count, check_name, quote
from evalfleet_core.base.errors import EvalfleetError, InputError
from evalfleet_core.quotas.permits import MAX_BURST, MAX_RATE, MIN_RATE, RateLimit

if TYPE_CHECKING:
    from concurrent.futures import Future


class rate_limit:
    """A limit on requests. Entering it, by `with` or `async with`, waits for a permit to make one.

    In an eval, all who use this `name` in the workspace share the permits, and waiting counts toward neither
    the timeout nor the latency. Outside one, this process alone does. Permits are evenly spaced, except that
    after a quiet spell `burst` of them come at once. One object may be shared and entered any number of times.
    """

    def __init__(self, name: str, requests_per_s: float, *, burst: int = 1) -> None:
        check_name("The rate limit's name", name)
        rate = requests_per_s
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not MIN_RATE <= rate <= MAX_RATE:
            raise InputError(
                f"requests_per_s must be a number from {MIN_RATE:.5f} to {MAX_RATE:,}, not {quote(rate)}. "
                "For 30 requests a minute, write 30 / 60."
            )
        self._limit = RateLimit(name, rate, check_count("burst", burst, MAX_BURST))

    def __enter__(self) -> None:
        clock = current_clock()
        if clock and clock.loop_thread == threading.get_ident():
            reason = (
                f"`with rate_limit({self._limit.name!r})` in async code would block every trial on the event loop. "
                "Use `async with`, or call the sync function through `asyncio.to_thread`."
            )
            # Frameworks catch a tool's error and show it only to the model.
            if trial := current_trial():
                trial.impose("error", reason)
            raise EvalfleetError(reason)
        with self._waiting():
            late = False
            while not self._may_use(self._join(late).result()):
                late = True

    async def __aenter__(self) -> None:
        import asyncio

        with self._waiting():
            late = False
            while not self._may_use(await asyncio.wrap_future(self._join(late))):
                late = True

    def __exit__(self, *_: object) -> None:
        """Give nothing back, since a permit is spent."""

    async def __aexit__(self, *_: object) -> None:
        pass

    def _join(self, first: bool) -> "Future[float]":
        from evalfleet._runtime.permit_queue import in_this_process, join

        return join(guard.shared_permits() or in_this_process, self._limit, first)

    def _may_use(self, good_until: float) -> bool:
        from evalfleet._runtime.permit_queue import may_use

        return may_use(self._limit, good_until)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        if (clock := current_clock()) is None:
            yield
            return
        from opentelemetry import trace

        started = time.monotonic()
        with clock:
            yield
        if (span := trace.get_current_span()).is_recording():
            span.add_event("rate_limit", {"name": self._limit.name, "waited_s": time.monotonic() - started})
