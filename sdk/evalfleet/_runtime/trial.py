"""The trial that the calling code is part of."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, cast

from evalfleet._declare.budget import BudgetExceeded
from evalfleet._declare.case import Case

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from opentelemetry.trace import Span

    from evalfleet_core.model.results import ToolCall
    from evalfleet_core.model.scalars import Outcome

TRIAL_KEY = "evalfleet.trial"
"""The trial travels in the OpenTelemetry context, which the threading instrumentation carries into threads."""


class Tracer(Protocol):
    def start_span(self, name: str, *, attributes: Any = None) -> "Span": ...

    def start_as_current_span(
        self, name: str, *, attributes: Any = None
    ) -> "AbstractContextManager[Span]": ...


@dataclass(eq=False)
class Trial:
    case: Case
    stubs: Mapping[str, Any]
    tracer: Tracer
    tool_calls: "list[ToolCall]" = field(default_factory=list)
    agent_running: bool = True
    """Calls made once the agent has ended, by a scorer or by a thread left behind, are not the agent's."""
    imposed: "tuple[Outcome, str] | None" = None
    """An outcome and its reason, which stand whatever the agent goes on to do."""
    on_call: "Callable[[int, ToolCall], None]" = lambda index, call: None
    """Hears of each recorded call, by its place in `tool_calls`, when it starts and again when it ends."""
    admit: "Callable[[Trial, ToolCall], int | None]" = lambda trial, call: None
    """Raises to refuse a call. Gives its place in `tool_calls` if a framework's span has already recorded it."""
    over_budget: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _pid: int = field(default_factory=os.getpid)

    def record(self, call: "ToolCall") -> int | None:
        """Add a call that is starting, if it is the agent's, and give its place. Raises if it is over budget."""
        self.stop_if_over_budget()
        if not (self.agent_running and self.is_here()):
            return None
        return self.enter(call, self.admit(self, call))

    def enter(self, call: "ToolCall", index: int | None = None) -> int:
        with self._lock:
            if index is None:
                index = len(self.tool_calls)
                self.tool_calls.append(call)
            else:
                self.tool_calls[index] = call
        self.on_call(index, call)
        return index

    def is_here(self) -> bool:
        """False in a forked child, whose records reach nobody, and whose locks may have been held at the fork."""
        return os.getpid() == self._pid

    def stop_if_over_budget(self) -> None:
        if self.over_budget:
            raise BudgetExceeded("This trial is over its budget.")

    def impose(self, outcome: "Outcome", reason: str) -> None:
        if self.agent_running and self.imposed is None:
            self.imposed = (outcome, reason)


def current_trial() -> Trial | None:
    # Production code that merely uses @tool should not pay for importing OpenTelemetry.
    get_value = getattr(sys.modules.get("opentelemetry.context"), "get_value", None)
    return cast(Trial | None, get_value(TRIAL_KEY)) if get_value else None
