"""The life of a trial's world: setting it up for each try of the agent, and clearing it whatever happened."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from opentelemetry import context

from evalfleet import Case, Eval
from evalfleet._declare.case import placed
from evalfleet._declare.scorer import Scorer
from evalfleet._runtime.trial import Trial
from evalfleet._world.environment import Environment
from evalfleet._world.folders import TrialFolder
from evalfleet._world.world import WORKDIR, Gone, GoneState, World
from evalfleet_core.base.values import describe_error, user_traceback
from evalfleet_core.traces import attributes as attrs
from evalfleet_workers.execution.agent_run import overdue
from evalfleet_workers.execution.calls import Called
from evalfleet_workers.execution.steps import FUNCTION, Steps, set_status
from evalfleet_workers.job import SET_UP, TEAR_DOWN, Suspect
from evalfleet_workers.tracing.roles import Roles
from evalfleet_workers.tracing.sink import step_tracer

_PARTS = ("agent", "scorers", "environment")


class TryWorld:
    """The folder, the processes and the environment of one try, whose `Trial` this puts in them."""

    def __init__(
        self, ev: Eval, trial: Trial, folder: TrialFolder, steps: Steps, roles: Roles, root: context.Context
    ) -> None:
        assert trial.case, "only a child process lacks it"
        self.teardown_error: str | None = None
        self.was_cut_short = False
        """Whether some of the trial's code did not end by itself, and so could not end its own processes."""
        self._eval, self._trial, self._steps, self._roles = ev, trial, steps, roles
        self._folder = trial.folder = folder
        self._world = World(folder)
        self._case = placed(trial.case, self._world)
        self._environment: Environment | None = None
        self._root = root
        self._is_cleared = False

    def for_scorers(self, case: Case) -> Case:
        return placed(case, self._world, self._case.state)

    def lose(self, why: str) -> None:
        """Stand for a world that is gone, so that a scorer which reaches for it gets an error and no empty one."""
        self._world = gone = Gone(self._folder, why)
        placed(self._case, gone, GoneState(gone))

    def is_needed_by(self, scorer: Scorer) -> bool:
        """Say whether the scorer could read something here that it would not find in an empty world."""
        if scorer.built_in or isinstance(self._world, Gone):
            return False
        return "env" in scorer.parameters or (
            "case" in scorer.parameters and bool(self._case.state or self._is_used())
        )

    async def set_up(self) -> Called:
        """Set the eval's environment up. `failure_of` reads how that went."""
        assert self._eval.environment
        self._environment = environment = Environment(self._eval.environment, self._case)
        called = await self._step(SET_UP, attrs.SET_UP, environment.set_up)
        self._world.give(called.value)
        return called

    async def end_agent(self) -> None:
        """End the processes of an agent that was stopped, and leave the environment's for the scorers."""
        self.was_cut_short = True
        await self._end_processes("agent")

    async def clear(self) -> None:
        """Tear the environment down, end the processes and remove the folder. A cancel takes effect only then."""
        if self._is_cleared:
            return
        self._is_cleared = True
        if self._environment or self._folder.has():
            await _to_its_end(self._clear())
        else:
            self._close(ends_processes=self.was_cut_short)

    def _is_used(self) -> bool:
        return self._eval.environment is not None or self._folder.has(WORKDIR)

    def _close(self, *, ends_processes: bool) -> None:
        self._folder.close()
        if ends_processes:
            self._folder.forbid(*_PARTS)

    async def _clear(self) -> None:
        try:
            if self._environment and self._environment.is_up:
                # They may hold a connection or a file that the tear-down needs to be free.
                await self._end_processes("agent", "scorers")
                await self._tear_down(self._environment)
        finally:
            if self._environment and self._environment.give_up():
                self._steps.abandon()
            # The processes of a plain trial that ended by itself stay, since later trials may share them.
            self._close(ends_processes=(ends_processes := self.was_cut_short or self._is_used()))
            if ends_processes:
                await self._end_processes(*_PARTS)
            if self._folder.has():
                await self._steps.aside(self._folder.remove)

    async def _end_processes(self, *parts: str) -> None:
        self._folder.forbid(*parts)
        if any(map(self._folder.has_started, parts)):
            await self._steps.aside(partial(self._folder.end_processes, *parts))

    async def _tear_down(self, environment: Environment) -> None:
        try:
            called = await self._step(TEAR_DOWN, attrs.TEAR_DOWN, environment.tear_down)
        except Suspect:  # A neighbour may be why it failed, but that is no reason to run the trial again.
            called = Called(error=RuntimeError("Its runner was blocked, or had run out of resources."))
        self.teardown_error = failure_of(called, "The tear-down", self._eval)
        if called.error:
            print(user_traceback(called.error), end="")

    async def _step(self, step: str, name: str, fn: Callable[[], Any]) -> Called:
        token = context.attach(self._root)
        try:
            with (
                step_tracer.start_as_current_span(name, attributes=FUNCTION) as span,
                self._roles.as_environment(self._trial),
            ):
                called = await self._steps.call_environment(step, fn)
                set_status(span, failure_of(called, "It", self._eval))
            return called
        finally:
            context.detach(token)


def failure_of(called: Called, who: str, ev: Eval) -> str | None:
    """Say how a set-up or a tear-down failed, if it did."""
    if called.timed_out:
        return overdue(who, ev.environment_timeout_s)
    return None if called.error is None else describe_error(called.error)


async def _to_its_end(work: Coroutine[Any, Any, None]) -> None:
    task, cancelled = asyncio.create_task(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from (None if task.cancelled() else task.exception())
    task.result()
