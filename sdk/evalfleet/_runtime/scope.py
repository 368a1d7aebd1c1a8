"""What the calling code is inside of: a step of a trial, a tool's call, or a library's background thread.

It is a context variable of its own, and not part of OpenTelemetry's context, which a child process may lack.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from evalfleet._tools.calls import Call


@dataclass(eq=False)
class Step:
    """One call of the agent or of a scorer."""

    blocked: str | None = None
    """Why the guard first stopped it, whether or not it caught the error."""
    awaited: object = None
    """The coroutine of an async one, which knows the user's line while a library's task does the work."""


class Scope(NamedTuple):
    step: Step | None = None
    call: "Call | None" = None
    allowed: bool = False
    """Whether an allowed tool is running, so that all that it reaches may act for real."""
    background: bool = False
    """Whether this is a thread that a library keeps for itself, and that only happened to start in a trial."""


scope: ContextVar[Scope] = ContextVar("evalfleet.scope", default=Scope())  # noqa: B039


@contextmanager
def inside(**changes: Any) -> Iterator[None]:
    token = scope.set(scope.get()._replace(**changes))
    try:
        yield
    finally:
        scope.reset(token)
