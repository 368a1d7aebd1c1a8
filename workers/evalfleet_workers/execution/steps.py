"""What calling the agent and calling a scorer have in common: blame for a failure, and retries."""

import asyncio
from collections.abc import Sequence

from opentelemetry.trace import Span, Status, StatusCode, use_span

from evalfleet import Eval
from evalfleet._declare.budget import BudgetExceeded
from evalfleet_core.base.values import describe_error
from evalfleet_core.traces import attributes as attrs
from evalfleet_workers.execution import retry
from evalfleet_workers.execution.calls import Call, Called, Caller
from evalfleet_workers.job import Job, Suspect, Witness
from evalfleet_workers.tracing import recording

_TOLERATED_STALL = 0.1
"""The share of a deadline for which the loop may be blocked before a timeout is blamed on a neighbour."""
_OK = Status(StatusCode.OK)
FUNCTION = {attrs.TYPE: "function"}


class Interrupted(Exception):
    """Carries a KeyboardInterrupt, or its like, from the user's code out of the loop to `Eval.run()`."""


class Steps:
    """One trial's calls. Each is named by its scorer, or by None for the agent."""

    def __init__(self, ev: Eval, job: Job, caller: Caller, witness: Witness | None) -> None:
        self.caller = caller
        self.watcher = witness if job["alone"] else None
        """The witness, if it is to hear of everything as it happens."""
        self._eval = ev
        self._job = job
        self._witness = witness

    async def call(self, scorer: str | None, calls: Sequence[Call], is_async: bool) -> list[Called]:
        witness, timeout_s = self._witness, calls[0].timeout_s
        if self.watcher:
            self.watcher.step(self._job["trace_id"], scorer, timeout_s)
        stalled_s = witness.stalled_s() if witness else 0
        made = await self.caller.make(calls, is_async)
        last = made[-1]  # No other can have failed.
        if witness is None:
            if _interrupts(last.error):
                raise Interrupted from last.error
        elif not self._job["alone"]:
            starved = last.timed_out and witness.stalled_s() - stalled_s > _TOLERATED_STALL * timeout_s
            if starved or isinstance(last.error, MemoryError):
                raise Suspect
        return made

    async def waited_to_retry(self, scorer: str | None, parent: Span, called: Called, retries: int) -> bool:
        """Back off, if the call failed in a way that may pass and has a retry left."""
        if retries >= self._eval.transient_retries or called.error is None:
            return False
        if (wait_s := retry.wait_s(called.error, retries)) is None:
            return False
        if witness := self._witness:
            timeout_s = self._eval.timeout_s if scorer is None else self._eval.scorer_timeout_s
            witness.step(self._job["trace_id"], scorer, wait_s + timeout_s)
        with (
            use_span(parent, record_exception=False, set_status_on_exception=False),
            recording.frames.start_as_current_span(attrs.RETRY, attributes=FUNCTION) as span,
        ):
            set_status(span, describe_error(called.error))
            await asyncio.sleep(wait_s)
        return True


def _interrupts(error: BaseException | None) -> bool:
    """Whether an error is meant for whoever called `Eval.run()`, as a KeyboardInterrupt is."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_interrupts, error.exceptions))
    return not isinstance(error, Exception | SystemExit | asyncio.CancelledError | BudgetExceeded | None)


def set_status(span: Span, error: str | None) -> None:
    span.set_status(_OK if error is None else Status(StatusCode.ERROR, error))
