"""One sample as it runs, which takes each step only when its trial asks, and in that trial's context.

Inspect runs a sample from start to end in tasks of its own. So the sample waits at three places: before its solver,
before each scorer, and before its clean-up.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import anyio
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Scorer
from inspect_ai.solver import Generate, Solver, TaskState
from inspect_ai.util import LimitExceededError

from evalfleet._inspect import internals

current: contextvars.ContextVar["dict[int, RunningSample]"] = contextvars.ContextVar("evalfleet.inspect")
"""In Inspect's tasks, the running samples by the epoch that each was sent as."""


class SampleFailed(Exception):
    """Inspect ended a sample with an error that did not pass through its solver."""


class _Answer(NamedTuple):
    """How a step ended. An exception travels as a value, since one that is no `Exception` would stop the loop."""

    value: Any = None
    error: BaseException | None = None


class _Step:
    def __init__(self, work: Callable[[], Awaitable[Any]] | None = None) -> None:
        self.work = work
        self.context = contextvars.copy_context()
        self.scope = anyio.CancelScope()
        self.done: asyncio.Future[_Answer] = asyncio.get_running_loop().create_future()

    def answer(self, value: Any = None, error: BaseException | None = None) -> None:
        if not self.done.done():
            self.done.set_result(_Answer(value, error))

    def carry(self) -> None:
        """Make the running task part of the trial, as the step's caller is."""
        for variable, value in self.context.items():
            variable.set(value)


class RunningSample:
    """A sample from its trial's set-up, in whose context it must be made, to its tear-down."""

    def __init__(self, sample: Sample, epoch: int, scorers: Mapping[str, Scorer]) -> None:
        self.sample, self.scorers = sample, scorers
        self.state: TaskState | None = None
        """What the solver left, once it has ended."""
        self.limit: str | None = None
        """The kind of Inspect's limit that ended the solver."""
        self.error: BaseException | None = None
        self.is_solving = self.is_scored = self._is_stopped = False
        self._epoch = epoch
        self._step = self._set_up = _Step()
        self._asked: asyncio.Queue[_Step | None] = asyncio.Queue()
        self._ended = asyncio.Event()
        self._ending: BaseException | None = None

    def __deepcopy__(self, _: object) -> "RunningSample":
        return self

    # The trial's side

    async def ready(self) -> None:
        """Wait until its sandbox is up."""
        await self._await(self._set_up)

    async def take(self, work: Callable[[], Awaitable[Any]] | None = None) -> Any:
        """Have it run its solver, or after that this work. Cancelling the caller cancels the step."""
        if self._ended.is_set():
            raise self._ending or SampleFailed("The sample has ended.")
        self._step = _Step(work)
        self._asked.put_nowait(self._step)
        return await self._await(self._step)

    async def finish(self) -> BaseException | None:
        """Let it go on to its clean-up, and return what that raised."""
        if self._ended.is_set():
            return None
        self._step.scope.cancel()
        for _ in range(2):  # It may have yet to pass both the solver and the scorers.
            self._asked.put_nowait(None)
        await self._ended.wait()
        return self._ending if self.error is None else None

    async def _await(self, step: _Step) -> Any:
        try:
            value, error = await step.done
        except asyncio.CancelledError:
            step.scope.cancel()
            raise
        if error is not None:
            raise error
        return value

    # Inspect's side

    def enter(self) -> None:
        self._set_up.carry()

    async def solve(self, solver: Solver, state: TaskState, generate: Generate) -> TaskState:
        self._set_up.answer()
        if step := await self._asked.get():
            step.carry()
            internals.set_epoch(state, self._epoch)
            self.is_solving = True
            try:
                with step.scope:
                    return await solver(state, generate)
            except (asyncio.CancelledError, GeneratorExit):
                self.limit = "time"
                raise
            except Exception as error:  # Inspect decides whether it is a failure, or a limit to score at.
                self.limit = error.type if isinstance(error, LimitExceededError) else None
                self.error = error
                raise
            except BaseException as stop:  # A budget's, say. It would end the eval that all the trials share.
                self.error = stop
            finally:
                self.is_solving = False
        self._is_stopped = True
        return state

    async def serve(self, state: TaskState) -> None:
        """Answer for the solver, and then run the scorers as they are asked for."""
        self.state = state
        self._step.answer(error=self.error if self._is_stopped else None)
        try:
            while step := await self._asked.get():
                step.carry()
                with step.scope:
                    await self._work(step)
        finally:
            self.enter()

    async def _work(self, step: _Step) -> None:
        try:
            step.answer(step.work and await step.work())
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            step.answer(error=error)

    def end(self, error: BaseException | None) -> None:
        """Hear that the sample has left Inspect's eval. The solver's own exception says more than Inspect's text."""
        is_the_solvers = isinstance(error, SampleFailed) and self.state is None and self.limit is None
        self._ending = (self.error if is_the_solvers else None) or error
        self._step.answer(error=self._ending or SampleFailed("The sample has ended."))
        self._ended.set()


def running_sample() -> RunningSample | None:
    """Return the sample that the caller is part of, if evalfleet sent it."""
    active = internals.sample_active()
    return current.get({}).get(active.epoch) if active else None
