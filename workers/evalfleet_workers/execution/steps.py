"""What the calls of the agent, the scorers and the environment share, as steps: suspicion, and calling again."""

import asyncio
import errno
import threading
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.trace import Span, Status, StatusCode, set_span_in_context

from evalfleet import Eval
from evalfleet._boundary.holding.holds import Holds, ProviderFailed
from evalfleet._boundary.holding.patience import Spoiled
from evalfleet._declare.budget import BudgetExceeded
from evalfleet._runtime import guard
from evalfleet._runtime.trial import SharedWorkFailed
from evalfleet._world.world import WorldGone
from evalfleet_core.base.errors import SideEffectBlocked
from evalfleet_core.base.values import describe_error, redact
from evalfleet_core.traces import attributes as attrs
from evalfleet_workers.execution import retry, stacks
from evalfleet_workers.execution.calls import Called, Caller
from evalfleet_workers.job import SET_UP, TEAR_DOWN, Exhausted, GivenBack, Job, Suspect
from evalfleet_workers.project.live import programs
from evalfleet_workers.runners.messages import Credited, Pulse, StepStarted, Stuck, Waiting, WorkerChannel
from evalfleet_workers.tracing import sink

_TOLERATED_STALL = 0.1
"""The share of a deadline for which the loop may be blocked before a timeout is blamed on a neighbour."""
_MAX_CAUSES = 20
_OK = Status(StatusCode.OK)
FUNCTION = {attrs.TYPE: "function"}


class Interrupted(Exception):
    """The user's code raised a KeyboardInterrupt or its like, which this carries out of the loop as its cause."""


class Steps:
    """One trial's steps. Each is named by its scorer, as `SET_UP` or `TEAR_DOWN`, or by None for the agent."""

    def __init__(
        self, ev: Eval, job: Job, caller: Caller, worker: WorkerChannel | None, holds: Holds
    ) -> None:
        self.scorer_reruns = 0
        self._holds = holds
        self._eval = ev
        self._job = job
        self._caller = caller
        self._worker = worker

    async def call(self, scorer: str | None, fns: Sequence[Callable[[], Any]], on_loop: bool) -> list[Called]:
        """Take a step, and perhaps those after it. Only the last one taken can have raised."""
        made = await self._call(scorer, fns, on_loop)
        while scorer and (spoiled := self.end_try(made[-1])):
            if spoiled.remedy == "lost" and len(made) == 1:
                return [Called(error=ProviderFailed(spoiled.reason))]
            self.scorer_reruns += 1
            self.announce(scorer)
            made = await self._call(scorer, fns[:1], on_loop)
        # A scorer that catches the guard's error has not done what it was meant to, so its score is void.
        return [c._replace(error=SideEffectBlocked(c.blocked)) if scorer and c.blocked else c for c in made]

    async def call_environment(self, step: str, fn: Callable[[], Any]) -> Called:
        """Take a step of the environment's, which is never taken again here."""
        self.announce(step)
        (called,) = await self._call(step, [fn], on_loop=True)
        if step == SET_UP and (spoiled := self.end_try(called)):
            return Called(error=ProviderFailed(spoiled.reason))
        return called._replace(error=SideEffectBlocked(called.blocked)) if called.blocked else called

    async def aside(self, fn: Callable[[], None]) -> None:
        """Do slow work of our own on a thread, while the worker's deadline stands still."""
        telling = self._worker and _Telling(self._worker, self._job["trace_id"])
        if telling:
            telling.waiting(True)
        try:
            await self._caller.call_own(fn)
        finally:
            if telling:
                telling.waiting(False)

    def announce(self, step: str | None, after_s: float = 0) -> None:
        """Tell the worker that a step is starting, whose deadline it would not otherwise know."""
        if self._worker:
            self._worker.send(StepStarted(self._job["trace_id"], step, after_s + self.timeout_s(step)))

    def abandon(self) -> None:
        self._caller.abandoned = True

    async def _call(
        self, scorer: str | None, fns: Sequence[Callable[[], Any]], on_loop: bool
    ) -> list[Called]:
        worker, trace_id, timeout_s = self._worker, self._job["trace_id"], self.timeout_s(scorer)
        if worker is None:
            made = await self._caller.call(fns, timeout_s, on_loop, None)
            if _interrupts(made[-1].error):
                raise Interrupted from made[-1].error
            return made
        if self._job["alone"]:
            made = [await self._call_alone(worker, scorer, fns[0], on_loop)]
        else:
            stalled_s = worker.stalled_s()
            made = await self._caller.call(fns, timeout_s, on_loop, _Telling(worker, trace_id))
            if made[-1].timed_out and worker.stalled_s() - stalled_s > _TOLERATED_STALL * timeout_s:
                raise Suspect
        if _ran_out(made[-1].error) and not (self._job["alone"] and self._job["on_new_runner"]):
            raise Exhausted
        has_failed = made[-1].timed_out or made[-1].error is not None
        if scorer != TEAR_DOWN and programs.may_have_lacked_one(self._holds, has_failed=has_failed):
            raise Exhausted
        return made

    async def _call_alone(
        self, worker: WorkerChannel, scorer: str | None, fn: Callable[[], Any], on_loop: bool
    ) -> Called:
        """Take a step that may take the runner with it, so the worker hears of it, and of where it is stuck."""
        trace_id, timeout_s, seen = self._job["trace_id"], self.timeout_s(scorer), list[str]()

        def tell(stack: str) -> None:
            seen.append(stack)
            worker.send(Stuck(trace_id, stack))

        worker.send(StepStarted(trace_id, scorer, timeout_s))
        with stacks.watching_loop(timeout_s, tell):
            (called,) = await self._caller.call([fn], timeout_s, on_loop, _Telling(worker, trace_id))
        return called._replace(stack=seen[-1]) if called.timed_out and seen and not called.stack else called

    def end_try(self, called: Called, stands: bool = False) -> Spoiled | None:
        """Say why a step must not count, if a provider has spoiled it. This raises if the run is to pause."""
        guard.hear_from_children()
        spoiled = self._holds.end_try(called.timed_out)
        if stands or spoiled is None:
            return None
        if spoiled.remedy == "pause":
            raise GivenBack(redact(spoiled.reason))
        return spoiled

    def timeout_s(self, scorer: str | None) -> float:
        if scorer in (SET_UP, TEAR_DOWN):
            return self._eval.environment_timeout_s
        return self._eval.timeout_s if scorer is None else self._eval.scorer_timeout_s

    async def waited_to_retry(self, scorer: str | None, span: Span, called: Called, retries: int) -> bool:
        """Back off, if the call failed in a way that may pass and has a retry left."""
        if retries >= self._eval.transient_retries or called.error is None:
            return False
        if (wait_s := retry.wait_s(called.error, retries)) is None:
            return False
        await self.wait_to_call_again(scorer, span, describe_error(called.error), wait_s)
        return True

    async def wait_to_call_again(self, scorer: str | None, span: Span, reason: str, wait_s: float) -> None:
        self.announce(scorer, after_s=wait_s)
        with sink.step_tracer.start_span(attrs.RETRY, set_span_in_context(span), attributes=FUNCTION) as wait:
            set_status(wait, reason)
            await asyncio.sleep(wait_s)


class _Telling:
    """A `WaitListener` that tells the worker, which holds the runner to its deadlines."""

    def __init__(self, worker: WorkerChannel, trace_id: str) -> None:
        self._worker = worker
        self._trace_id = trace_id
        self._loop_thread = threading.get_ident()

    def waiting(self, is_waiting: bool) -> None:
        # A sync client that is held within async code blocks the loop, whose pulses would then stop.
        pulses = [Pulse()] if threading.get_ident() == self._loop_thread else []
        self._worker.send(Waiting(self._trace_id, is_waiting), *pulses)

    def credited(self, seconds: float) -> None:
        self._worker.send(Credited(self._trace_id, seconds))


def _ran_out(error: BaseException | None, depth: int = 0) -> bool:
    """Say whether an error, or one that led to it, is for want of descriptors, threads, memory or shared work."""
    if error is None or depth > _MAX_CAUSES:
        return False
    if isinstance(error, BaseExceptionGroup):
        return any(_ran_out(member, depth + 1) for member in error.exceptions)
    return (
        isinstance(error, MemoryError | SharedWorkFailed)
        or (isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM))
        or (isinstance(error, RuntimeError) and error.args == ("can't start new thread",))
        or _ran_out(error.__cause__ or error.__context__, depth + 1)
    )


def _interrupts(error: BaseException | None) -> bool:
    """Say whether an error is meant for whoever called `Eval.run()`, as a KeyboardInterrupt is."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_interrupts, error.exceptions))
    ours = BudgetExceeded | ProviderFailed | WorldGone
    return not isinstance(error, Exception | SystemExit | asyncio.CancelledError | ours | None)


def set_status(span: Span, error: str | None) -> None:
    span.set_status(_OK if error is None else Status(StatusCode.ERROR, error))
