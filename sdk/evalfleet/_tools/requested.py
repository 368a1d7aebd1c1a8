"""The tools that an agent's model asks for: noting them, and stopping one whose stub would not answer."""

from collections.abc import Mapping
from dataclasses import dataclass

from evalfleet._boundary import origin
from evalfleet._boundary.blocks import block
from evalfleet._boundary.incoming import Listener
from evalfleet._boundary.policy import Policy
from evalfleet._boundary.request import Request
from evalfleet._boundary.rules.replies import ToolRequests
from evalfleet._runtime.asked_tools import AskedTools
from evalfleet._runtime.trial import Trial
from evalfleet._tools.known import has_hold_on
from evalfleet_core.base.errors import SideEffectBlocked

recording_loops: set[str] = set()
"""The modules of the agent loops whose tools are recorded. What else their model asks for, such as a handoff or
the final answer, is no tool."""


def listener(trial: Trial | None, policy: Policy, request: Request) -> Listener | None:
    """Return what must hear the reply to a model request before the agent does, if anything must."""
    if trial and trial.halted:  # The client is trying again, and the model would only say the same.
        raise SideEffectBlocked(trial.halted)
    if trial and not (trial.agent_running or trial.ended):  # It is a judge's.
        return None
    in_a_loop = origin.called_through(*recording_loops) and not origin.called_through("pydantic_ai.direct")
    noted = trial.tool_requests if trial and not in_a_loop else None
    if noted is None and not policy.stubs:
        return None
    return _Requested(policy, trial, ToolRequests(request.json()), noted)


@dataclass
class _Requested:
    policy: Policy
    trial: Trial | None
    reply: ToolRequests
    noted: AskedTools | None

    def replied(self, status: int, headers: Mapping[str, str]) -> None:
        pass

    def hear(self, chunk: bytes) -> bytes:
        # A stub must be checked before the agent hears of its tool, and a fork may have a held lock.
        if chunk and self.noted and not self.policy.stubs and self.trial and self.trial.is_here():
            self.noted.read_later(self.reply, chunk)
            return chunk
        for asked in self.reply.feed(chunk) if chunk else ():
            if self.noted:
                self.noted.add(asked)
            if asked.name in self.policy.stubs and not has_hold_on(asked.name):
                self._stop(asked.name)
        return chunk

    def end(self, error: BaseException | None) -> None:
        pass

    def _stop(self, tool: str) -> None:
        reason = (
            f"The model asked for {tool}, and its stub would not have answered: no tool or function "
            "of that name is within reach. Stub the function that does the work by its import path, or "
            "the request that it makes."
        )
        if self.trial:
            self.trial.halted = reason
        block(f"{tool}, which its stub cannot reach", allow=None, tool=tool, reason=reason)
