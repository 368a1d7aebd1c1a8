"""The one long-lived Inspect eval of a process, which trials feed with samples. Inspect allows no second one."""

import asyncio
import contextvars
import copy
import functools
import itertools
import tempfile
from collections.abc import Mapping
from typing import Any

from inspect_ai import SampleSource, Task, enqueue_sample, eval_async, task_with
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample
from inspect_ai.scorer import Score, Scorer, Target, scorer
from inspect_ai.solver import Generate, Solver, TaskState, chain, solver

from evalfleet._inspect import internals, running
from evalfleet._inspect.running import RunningSample, SampleFailed, running_sample
from evalfleet._runtime import guard
from evalfleet._runtime.role import role
from evalfleet._runtime.scope import inside
from evalfleet._runtime.trial import SharedWorkFailed
from evalfleet_core.base.values import real_error

_CLOSING_S = 30


class Feed:
    """A task's eval, which starts with the first sample, and again with the next if it has died."""

    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        self.task = task
        self._options = options
        self._live: _LiveEval | None = None

    async def send(self, sample: Sample, its_run: RunningSample) -> None:
        if self._live is None or self._live.death:
            self._live = _LiveEval(self.task, self._options)
        await self._live.send(sample, its_run)

    async def close(self) -> None:
        if self._live:
            await self._live.close()


class _LiveEval(SampleSource):
    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        self.death: str | None = None
        self._running: dict[int, RunningSample] = {}
        self._epochs = itertools.count(1)
        """An id that comes twice in one epoch ends the eval, so each try has an epoch of its own."""
        self._started, self._woken = asyncio.Event(), asyncio.Event()
        self._is_closing = False
        self._context = contextvars.Context()
        self._hosting = asyncio.create_task(self._host(task, options), context=contextvars.Context())

    async def send(self, sample: Sample, its_run: RunningSample) -> None:
        await self._started.wait()
        if self.death:
            raise SharedWorkFailed(self.death)
        self._running[epoch := next(self._epochs)] = its_run
        self._context.run(enqueue_sample, sample, epoch=epoch)
        self._woken.set()

    async def close(self) -> None:
        self._is_closing = True
        self._woken.set()
        await asyncio.wait([self._hosting], timeout=_CLOSING_S)
        self._hosting.cancel()
        await asyncio.wait([self._hosting], timeout=_CLOSING_S)

    async def next_samples(self) -> list[Sample] | None:
        self._context = contextvars.copy_context()
        self._started.set()
        if not self._is_closing:
            await self._woken.wait()
            self._woken.clear()
        return None if self._is_closing else []

    async def sample_complete(self, sample: EvalSample) -> None:
        active = internals.sample_active()
        assert active, "Inspect calls this from the sample's task"
        self._running.pop(active.epoch).end(SampleFailed(sample.error.message) if sample.error else None)

    async def _host(self, task: Task, options: Mapping[str, Any]) -> None:
        running.current.set(self._running)
        cause = "It was cancelled."
        try:
            # Inspect's own work, such as building an image, may act. A sample takes on its trial's limits.
            with inside(allowed=True), tempfile.TemporaryDirectory(dir=guard.folder()) as logs:
                internals.init_display_type("none")
                (log,) = await eval_async(
                    self._fed(task),
                    model=task.model,
                    log_dir=logs,
                    log_samples=False,
                    log_realtime=False,
                    log_model_api=False,
                    score_display=False,
                    ctl_server=False,
                    **options,
                )
            cause = log.error.message if log.error else f"Its status is {log.status}."
        except BaseException as error:
            cause = real_error(error)
        finally:
            self.death = f"Inspect's eval ended. {cause}"
            self._started.set()
            while self._running:
                self._running.popitem()[1].end(SharedWorkFailed(self.death))

    def _fed(self, task: Task) -> Task:
        fed = task_with(
            copy.copy(task),
            dataset=self,
            setup=None,
            solver=_in_its_trial(chain(task.setup or [], task.solver)),
            scorer=[*map(_for_the_solver, task.scorer or ()), _waiting()],
            metrics=None,
            epochs=1,
            fail_on_error=False,
            headline_metric=None,
        )
        fed.epochs_reducer = None
        return fed


def _in_its_trial(inner: Solver) -> Solver:
    @solver(name="evalfleet_trial")
    def wrapping() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            its_run = running_sample()
            assert its_run, "every sample is sent with one"
            return await its_run.solve(inner, state, generate)

        return solve

    return wrapping()


@scorer(metrics=[], name="evalfleet_scoring")
def _waiting() -> Scorer:
    """Return the scorer in which a sample waits for ours. It gives Inspect no score, which Inspect would keep."""

    async def wait(state: TaskState, target: Target) -> None:
        if (its_run := running_sample()) and not its_run.is_solving:
            await its_run.serve(state)

    return wait


def _for_the_solver(inner: Scorer) -> Scorer:
    """Return a scorer that scores only when a solver asks, as `react(attempts=...)` does."""

    @functools.wraps(inner)
    async def score(state: TaskState, target: Target) -> Score | None:
        if (its_run := running_sample()) and its_run.is_solving:
            with role("grader"):
                return await inner(state, target)
        return None

    return score
