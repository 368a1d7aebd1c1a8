"""The trial that the calling code is part of."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from evalfleet._case import Case

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

    from evalfleet._wire import Outcome, ToolCall

CONTEXT_KEY = "evalfleet.trial"
"""The trial travels in the OpenTelemetry context, which the threading instrumentation carries into threads."""


@dataclass(eq=False)
class Trial:
    case: Case
    stubs: Mapping[str, Any]
    tracer: "Tracer"
    tool_calls: "list[ToolCall]" = field(default_factory=list)
    agent_running: bool = True
    """Calls made once the agent has ended, by a scorer or by a thread left behind, are not the agent's."""
    imposed: "tuple[Outcome, str] | None" = None
    """An outcome and its reason, which stand whatever the agent goes on to do."""
    on_call: "Callable[[int, ToolCall], None]" = lambda index, call: None
    """Hears of each recorded call, by its place in `tool_calls`, when it starts and again when it ends."""
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _pid: int = field(default_factory=os.getpid)

    def record(self, call: "ToolCall") -> int | None:
        """Add a call that is starting, if it is the agent's, and give its place."""
        # In a forked child the record reaches nobody, and the lock may have been held at the fork.
        if not self.agent_running or os.getpid() != self._pid:
            return None
        with self._lock:
            index = len(self.tool_calls)
            self.tool_calls.append(call)
        self.on_call(index, call)
        return index

    def impose(self, outcome: "Outcome", reason: str) -> None:
        if self.agent_running and self.imposed is None:
            self.imposed = (outcome, reason)


def current() -> Trial | None:
    # Production code that merely uses @tool should not pay for importing OpenTelemetry.
    get_value = getattr(sys.modules.get("opentelemetry.context"), "get_value", None)
    return cast(Trial | None, get_value(CONTEXT_KEY)) if get_value else None
