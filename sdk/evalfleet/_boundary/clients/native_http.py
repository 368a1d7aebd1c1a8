"""Judging a request that native code sends. Its reply never reaches Python, so it cannot be stubbed or counted."""

from evalfleet._boundary.blocks import block, general_url
from evalfleet._boundary.request import Request
from evalfleet._boundary.rules import harmless
from evalfleet._runtime import guard
from evalfleet._runtime.scope import scope


def check_request(request: Request, library: str) -> None:
    """Raise `SideEffectBlocked` unless the request is a read or is allowed, and has no stub."""
    policy = guard.policy()
    if policy is None or scope.get().allowed:
        return
    if policy.stub_for(request) or not (harmless.is_read(request) or policy.allow.covers_request(request)):
        shown = general_url(request.location)
        block(f"{request.method} {shown} (by {library})", allow=shown)
