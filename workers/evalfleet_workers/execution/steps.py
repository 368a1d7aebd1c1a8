"""A step is one call of the agent or of a scorer. This is what the two share: suspicion, and retries."""

import asyncio
import errno
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.trace import Span, Status, StatusCode, set_span_in_context

from evalfleet import Eval
from evalfleet._declare.budget import BudgetExceeded
from evalfleet_core.base.errors import SideEffectBlocked
from evalfleet_core.base.values import describe_error
from evalfleet_core.traces import attributes as attrs
from evalfleet_workers.execution import retry
from evalfleet_workers.execution.calls import Called, Caller
from evalfleet_workers.job import Exhausted, Job, Suspect
from evalfleet_workers.runners.messages import StepStarted, Waiting, WorkerChannel
from evalfleet_workers.tracing import recording

_TOLERATED_STALL = 0.1
"""The share of a deadline for which the loop may be blocked before a timeout is blamed on a neighbour."""
_MAX_CAUSES = 20
_OK = Status(StatusCode.OK)
FUNCTION = {attrs.TYPE: "function"}


class Interrupted(Exception):
    """The user's code raised a KeyboardInterrupt or its like, which this carries out of the loop as its cause."""


class Steps:
    """One trial's steps. Each is named by its scorer, or by None for the agent."""

    def __init__(self, ev: Eval, job: Job, caller: Caller, worker: WorkerChannel | None) -> None:
        self._eval = ev
        self._job = job
        self._caller = caller
        self._worker = worker

    async def call(self, scorer: str | None, fns: Sequence[Callable[[], Any]], on_loop: bool) -> list[Called]:
        """Take a step, and perhaps those after it. Only the last one taken can have raised."""
        made = await self._call(scorer, fns, on_loop)
        # A scorer that catches the guard's error has not done what it was meant to, so its score is void.
        return [c._replace(error=SideEffectBlocked(c.blocked)) if scorer and c.blocked else c for c in made]

    async def _call(
        self, scorer: str | None, fns: Sequence[Callable[[], Any]], on_loop: bool
    ) -> list[Called]:
        worker, trace_id, timeout_s = self._worker, self._job["trace_id"], self.timeout_s(scorer)
        if worker is None:
            made = await self._caller.call(fns, timeout_s, on_loop, None)
            if _interrupts(made[-1].error):
                raise Interrupted from made[-1].error
            return made
        if self._job["alone"]:  # The worker must then hear of each step.
            worker.send(StepStarted(trace_id, scorer, timeout_s))
            fns = fns[:1]
        stalled_s = worker.stalled_s()
        made = await self._caller.call(fns, timeout_s, on_loop, lambda on: worker.send(Waiting(trace_id, on)))
        starved = made[-1].timed_out and worker.stalled_s() - stalled_s > _TOLERATED_STALL * timeout_s
        if starved and not self._job["alone"]:
            raise Suspect
        if _ran_out(made[-1].error) and not (self._job["alone"] and self._job["on_new_runner"]):
            raise Exhausted
        return made

    def timeout_s(self, scorer: str | None) -> float:
        return self._eval.timeout_s if scorer is None else self._eval.scorer_timeout_s

    async def waited_to_retry(self, scorer: str | None, span: Span, called: Called, retries: int) -> bool:
        """Back off, if the call failed in a way that may pass and has a retry left."""
        if retries >= self._eval.transient_retries or called.error is None:
            return False
        if (wait_s := retry.wait_s(called.error, retries)) is None:
            return False
        if self._worker:
            self._worker.send(StepStarted(self._job["trace_id"], scorer, wait_s + self.timeout_s(scorer)))
        with recording.step_tracer.start_span(
            attrs.RETRY, set_span_in_context(span), attributes=FUNCTION
        ) as wait:
            set_status(wait, describe_error(called.error))
            await asyncio.sleep(wait_s)
        return True


def _ran_out(error: BaseException | None, depth: int = 0) -> bool:
    """Say whether an error, or one that led to it, is for want of descriptors, threads or memory."""
    if error is None or depth > _MAX_CAUSES:
        return False
    if isinstance(error, BaseExceptionGroup):
        return any(_ran_out(member, depth + 1) for member in error.exceptions)
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM))
        or (isinstance(error, RuntimeError) and error.args == ("can't start new thread",))
        or _ran_out(error.__cause__ or error.__context__, depth + 1)
    )


def _interrupts(error: BaseException | None) -> bool:
    """Say whether an error is meant for whoever called `Eval.run()`, as a KeyboardInterrupt is."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_interrupts, error.exceptions))
    return not isinstance(error, Exception | SystemExit | asyncio.CancelledError | BudgetExceeded | None)


def set_status(span: Span, error: str | None) -> None:
    span.set_status(_OK if error is None else Status(StatusCode.ERROR, error))
