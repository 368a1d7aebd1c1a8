"""The tools that an agent's model asks for: noting them, and stopping one whose stub would not answer."""

from collections.abc import Callable

from evalfleet._boundary import origin
from evalfleet._boundary.blocks import block
from evalfleet._boundary.policy import Policy
from evalfleet._boundary.request import Request
from evalfleet._boundary.rules.replies import ToolRequests
from evalfleet._runtime import guard
from evalfleet._tools.known import has_hold_on
from evalfleet_core.base.errors import SideEffectBlocked

_MAX_REQUESTS = 10_000

recording_loops: set[str] = set()
"""The modules of the agent loops whose tools are recorded. What else their model asks for, such as a handoff or
the final answer, is no tool."""


def listener(policy: Policy, request: Request) -> Callable[[bytes], None] | None:
    """Return what must hear the reply to a model request before the agent does, if anything must."""
    trial = guard.likely_trial()
    if trial and trial.halted:  # The client is trying again, and the model would only say the same.
        raise SideEffectBlocked(trial.halted)
    if trial and not (trial.agent_running or trial.ended):  # It is a judge's.
        return None
    in_a_loop = origin.called_through(*recording_loops) and not origin.called_through("pydantic_ai.direct")
    noted = trial.tool_requests if trial and not in_a_loop else None
    if noted is None and not policy.stubs:
        return None
    reply = ToolRequests(request.json())

    def listen(chunk: bytes) -> None:
        for asked in reply.feed(chunk):
            if noted is not None and len(noted) < _MAX_REQUESTS:
                noted.append(asked)
            if asked.name in policy.stubs and not has_hold_on(asked.name):
                reason = (
                    f"The model asked for {asked.name}, and its stub would not have answered: no tool or function "
                    "of that name is within reach. Stub the function that does the work by its import path, or "
                    "the request that it makes."
                )
                if trial:
                    trial.halted = reason
                block(
                    f"{asked.name}, which its stub cannot reach", allow=None, tool=asked.name, reason=reason
                )

    return listen
