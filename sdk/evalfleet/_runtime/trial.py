"""The trial that the calling code is part of, and the clock of its waits.

Both travel in the OpenTelemetry context, which the collector carries into threads.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, cast

from evalfleet._boundary.bodies import Bodies
from evalfleet._declare.budget import Budget, BudgetExceeded
from evalfleet._declare.case import Case
from evalfleet._runtime.asked_tools import AskedTools

# A child process imports this module too, and may have nothing but the standard library.
if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

    from evalfleet._boundary.holding.holds import Holds
    from evalfleet._boundary.metering.calls import CallMeter
    from evalfleet._boundary.policy import Policy
    from evalfleet._boundary.replaying.hearing import ExchangeRecorder
    from evalfleet._boundary.replaying.recorded import Recorded
    from evalfleet._world.folders import TrialFolder
    from evalfleet_core.model.blocks import Block
    from evalfleet_core.model.results import ToolCall
    from evalfleet_core.model.scalars import Outcome

TRIAL_KEY = "evalfleet.trial"
CLOCK_KEY = "evalfleet.waits"
MAX_BLOCKS = 20

adopted: Trial | None = None
"""The trial that all of this process is part of, if it is the child of one."""


_pid = os.getpid()


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_note_fork)


class SharedWorkFailed(Exception):
    """Something that a process's trials share has died beneath this one, perhaps of what another did."""


class ToolSpan(Protocol):
    def end(self, is_blocked: bool, error: BaseException | None, end_ns: int) -> None: ...


@dataclass(eq=False)
class Trial:
    """One try of an agent at a case, or its scoring, as the tools that it calls see it."""

    case: Case | None
    """A process that was spawned has none."""
    policy: Policy
    tracer: Tracer
    tool_calls: list[ToolCall] = field(default_factory=list)
    agent_running: bool = True
    """Calls made once the agent has ended, by a scorer or by a thread left behind, are not the agent's."""
    imposed: tuple[Outcome, str] | None = None
    """An outcome and its reason, which stand whatever the agent goes on to do."""
    on_call: Callable[[int, ToolCall], None] = lambda index, call: None
    """The listener for each recorded call and its place in `tool_calls`, as it starts and as it ends."""
    admit: Callable[[Trial, ToolCall], int | None] = lambda trial, call: None
    """The budget's check, which raises to refuse a call. It returns the place of one that is recorded already."""
    folder: TrialFolder | None = None
    part: str = "agent"
    """Whose it is, and so whose the processes are that it starts: the `agent`, the `scorers` or the `environment`."""
    start_tool_span: Callable[[ToolCall, int], ToolSpan | None] = lambda call, start_ns: None
    role: str | None = None
    """The role that it stands for within that part."""
    roles: RoleKeeper | None = None
    meter: CallMeter | None = None
    holds: Holds | None = None
    recorder: ExchangeRecorder | None = None
    recorded: Recorded | None = None
    bodies: Bodies = field(default_factory=Bodies)
    over_budget: bool = False
    blocks: list[Block] = field(default_factory=list)
    ended: bool = False
    """Whether its result is made, so that a block in what it left running is no longer its own."""
    halted: str | None = None
    """Why it may no longer call a model."""
    stubs_called: set[str] = field(default_factory=set)
    tool_requests: AskedTools = field(default_factory=AskedTools)
    """What the agent's model has asked for, outside the frameworks whose calls are recorded."""
    calls_in_children: list[Any] = field(default_factory=list)
    """The calls that its child processes have reported, and that are yet to be recorded."""
    number: int | None = field(default_factory=itertools.count(1).__next__)
    """What its child processes know it by."""
    pid: int = field(default_factory=os.getpid)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def stubs(self) -> Mapping[str, Any]:
        return self.policy.stubs

    def note_block(self, block: Block, reason: str) -> None:
        self.impose("blocked", reason)
        if len(self.blocks) < MAX_BLOCKS and block not in self.blocks:
            self.blocks.append(block)

    def record(self, call: ToolCall) -> int | None:
        """Add a call that is starting, if it is the agent's, and give its place. Raises if it is over budget."""
        self.stop_if_over_budget()
        if not (self.agent_running and self.is_here()):
            return None
        return self.enter(call, self.admit(self, call))

    def enter(self, call: ToolCall, index: int | None = None) -> int:
        with self._lock:
            if index is None:
                index = len(self.tool_calls)
                self.tool_calls.append(call)
            else:
                self.tool_calls[index] = call
        self.on_call(index, call)
        return index

    def is_here(self) -> bool:
        """Say whether this is the trial's process. A child must report to it, and a fork's locks may be held."""
        return _pid == self.pid

    def stop_if_over_budget(self) -> None:
        if self.over_budget:
            raise BudgetExceeded("This trial is over its budget.")

    def impose(self, outcome: Outcome, reason: str) -> None:
        if self.agent_running and self.imposed is None:
            self.imposed = (outcome, reason)


class RoleKeeper(Protocol):
    def entered(self, trial: Trial, name: str, budget: Budget | None) -> AbstractContextManager[None]:
        """Return a block in which the current trial is the one that stands for this role."""


class WaitListener(Protocol):
    def waiting(self, is_waiting: bool) -> None:
        """Hear that a clock has started or stopped."""

    def credited(self, seconds: float) -> None:
        """Hear of time that has turned out to be a wait."""


_open_clocks: set[WaitClock] = set()


class WaitClock:
    """The time for which one call of an agent or a scorer has waited for permits and providers.

    It runs while any `with` block on it is open, so concurrent waits count once. It is made on the thread of the
    loop that trials share. Time in a role is a wait too, and is also counted apart, for the roles' own deadline.
    """

    def __init__(self, listener: WaitListener | None) -> None:
        self.loop_thread = threading.get_ident()
        self.pid = os.getpid()
        self._listener = listener
        self._lock = threading.Lock()
        self._waiters = self._roles = 0
        self._since = self._stopped_at = self._total_s = 0.0
        self._roles_since = self._roles_s = 0.0
        _open_clocks.add(self)

    def __enter__(self) -> None:
        self._change(1, 0)

    def __exit__(self, *_: object) -> None:
        self._change(-1, 0)

    @contextmanager
    def in_role(self) -> Iterator[None]:
        self._change(1, 1)
        try:
            yield
        finally:
            self._change(-1, -1)

    def roles_s(self) -> float:
        """Return the time in roles, without that in which they waited in turn."""
        since = self._roles_since
        return self._roles_s + (time.monotonic() - since if since else 0)

    def _change(self, waiters: int, roles: int) -> None:
        with self._lock:
            now, before = time.monotonic(), self._waiters
            self._waiters += waiters
            if self._roles or roles:
                self._roles += roles
                self._roles_s = self.roles_s()
                self._roles_since = now if self._roles == self._waiters > 0 else 0
            if not before:
                self._since = now
            if not self._waiters:
                self._stopped_at = now
                self._total_s += now - self._since
                self._tell(False)
            elif waiters > 0 and before == self._roles - roles:
                self._tell(True)

    def credit(self, seconds: float, *, is_past: bool = False) -> None:
        """Count so many seconds as a wait. Unless they are long past, they are the last, and count only once."""
        with self._lock:
            now = time.monotonic()
            if self._roles_since:
                self._roles_s -= seconds if is_past else min(seconds, now - self._roles_since)
            if not is_past:
                seconds = 0 if self._waiters else min(seconds, now - self._stopped_at)
            if seconds > 0:
                self._total_s, self._stopped_at = self._total_s + seconds, now
                if self._listener:
                    self._listener.credited(seconds)

    def waited_s(self) -> float:
        if not (self._since or self._total_s):
            return 0
        with self._lock:
            return self._total_s + (time.monotonic() - self._since if self._waiters else 0)

    def close(self) -> None:
        """End the call, so that nobody hears of what it left waiting."""
        with self._lock:
            if self._waiters:
                self._tell(False)
            self._listener = None
        _open_clocks.discard(self)

    def _tell(self, waiting: bool) -> None:
        if self._listener:
            self._listener.waiting(waiting)


@contextmanager
def waiting(*, blocks_thread: bool) -> Iterator[None]:
    """Run the caller's clock. A wait that blocks the trials' event loop is a wait for every one of them."""
    with ExitStack() as stack:
        if own := current_clock():
            blocks_loop = blocks_thread and own.loop_thread == threading.get_ident()
            for clock in _open_clocks.copy() if blocks_loop else [own]:
                if clock.loop_thread == own.loop_thread:
                    stack.enter_context(clock)
        yield


def current_trial() -> Trial | None:
    return adopted or cast(Trial | None, _from_context(TRIAL_KEY))


def current_clock() -> WaitClock | None:
    clock = cast(WaitClock | None, _from_context(CLOCK_KEY))
    # In a forked child the clock is read by nobody, and its lock may have been held at the fork.
    return clock if clock and clock.pid == os.getpid() else None


def _from_context(key: str) -> object:
    # Production code that merely uses @tool should not pay for importing OpenTelemetry.
    get_value = getattr(sys.modules.get("opentelemetry.context"), "get_value", None)
    return get_value(key) if get_value else None
