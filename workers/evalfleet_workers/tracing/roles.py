"""The roles of one trial. Each has a `Trial`, a meter and a recording of its own, as the scorers have."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from evalfleet._declare.budget import Budget, Prices
from evalfleet._runtime.trial import Trial, current_clock
from evalfleet._tools.calls import record_calls_in_children
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import real_error
from evalfleet_core.model.blocks import Block
from evalfleet_core.model.results import MAX_ROLES, Usage
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.paid import Paid
from evalfleet_workers.execution.reporting import Progress
from evalfleet_workers.job import EncodedSpans
from evalfleet_workers.tracing.meter import Meter, within
from evalfleet_workers.tracing.recorder import Recorder

_MAX_CAUSES = 20


@dataclass
class _Playing:
    """A role in one try."""

    trial: Trial
    meter: Meter
    recorder: Recorder
    raised: BaseException | None = None
    """The last exception that left its block."""


class Roles:
    """The roles that the agent, the scorers and the environment enter, by that part of the trial and by name."""

    def __init__(self, prices: Prices, trials: set[Trial], progress: Progress) -> None:
        self._blocks: list[Block] = []
        self._prices = prices
        self._trials = trials
        self._progress = progress
        self._meters: dict[tuple[str, str], Meter] = {}
        self._playing: dict[tuple[str, str], _Playing] = {}
        self._retried: set[str] = set()
        self._lock = threading.Lock()

    @contextmanager
    def entered(self, trial: Trial, name: str, budget: Budget | None) -> Iterator[None]:
        playing, clock = self._play(trial, trial.part, name), current_clock()
        if budget:
            playing.meter.budget = budget
        if playing.trial is trial:
            yield
            return
        facts = {attrs.TYPE: "function", attrs.ROLE: name}
        # The span begins outside the role's trial, whose budget may be spent.
        with trial.tracer.start_as_current_span(f"role {name}", attributes=facts):
            try:
                with clock.in_role() if clock else nullcontext(), within(playing.trial, playing.meter):
                    yield
            except BaseException as error:
                playing.raised = error
                raise

    @contextmanager
    def as_environment(self, trial: Trial) -> Iterator[None]:
        """Be the environment of this trial, which is a part and a role at once."""
        playing = self._play(trial, "environment", "environment")
        with within(playing.trial, playing.meter):
            yield

    def failure(self, error: BaseException | None) -> str | None:
        """Say how one of the agent's roles has failed, if one was stopped, or raised the error that ended the agent."""
        for (part, name), playing in self._playing.copy().items():
            if part == "agent" and playing.trial.imposed:
                return f"The role {name!r} failed. {playing.trial.imposed[1]}"
            if part == "agent" and playing.raised and _came_of(error, playing.raised):
                return f"The role {name!r} failed. {real_error(playing.raised)}"
        return None

    def end_try(self, part: str, *, counts: bool = True) -> EncodedSpans:
        """End a part's roles, and return their recordings. After a try that does not count, they start afresh."""
        entries: EncodedSpans = []
        if not counts:
            self._retried.add(part)
        for key in [key for key in self._playing.copy() if key[0] == part]:
            playing = self._playing.pop(key)
            record_calls_in_children(playing.trial)
            playing.trial.agent_running, playing.trial.ended = False, True
            self._trials.discard(playing.trial)
            recording = playing.recorder.close()
            if counts:
                entries += recording
                self._blocks += playing.trial.blocks
            else:
                playing.meter.restart_budget()
        return entries

    def take_blocks(self) -> list[Block]:
        """Return what the guard kept the roles from doing that have ended since this was last asked."""
        blocks, self._blocks = self._blocks, []
        return blocks

    def close(self, part: str) -> tuple[dict[str, Usage], Paid]:
        """Return what a part's roles have used through all its tries, and how much of that this experiment paid."""
        if not self._meters:
            return {}, Paid()
        meters = {name: self._meters.pop((own, name)) for own, name in list(self._meters) if own == part}
        used = {name: usage for name, meter in meters.items() if (usage := meter.close())}
        return used, Paid.total(meter.accounted() for meter in meters.values())

    def _play(self, trial: Trial, part: str, name: str) -> _Playing:
        with self._lock:
            if playing := self._playing.get((part, name)):
                return playing
            if (meter := self._meters.get((part, name))) is None:
                if len(self._meters) >= MAX_ROLES:
                    raise InputError(f"A trial can have {MAX_ROLES} roles, and {name!r} would be one more.")
                meter = self._meters[part, name] = self._progress.follow(Meter(self._prices, role=name))
            own = Trial(trial.case, trial.policy, trial.tracer, folder=trial.folder, part=part, role=name)
            own.holds, own.roles, own.stubs_called, own.admit = (
                trial.holds,
                self,
                trial.stubs_called,
                meter.admit,
            )
            own.start_tool_span = trial.start_tool_span
            recorder = self._progress.record(own, _asker(part, name), may_replay=part not in self._retried)
            self._trials.add(own)
            playing = self._playing[part, name] = _Playing(own, meter, recorder)
            return playing


def _asker(part: str, name: str) -> str:
    return name if part == name else f"role {name}" if part == "agent" else f"role {name} of the {part}"


def _came_of(error: BaseException | None, cause: BaseException, depth: int = 0) -> bool:
    if error is None or error is cause or depth > _MAX_CAUSES:
        return error is cause
    earlier = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    return any(_came_of(each, cause, depth + 1) for each in earlier)
