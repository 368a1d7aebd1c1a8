"""Getting an answer from a stub."""

import contextvars
import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from evalfleet._boundary.blocks import block
from evalfleet._boundary.policy import UNAVAILABLE, Policy
from evalfleet._runtime import guard

UNKNOWN: Mapping[str, inspect.Parameter] = {}


def take(policy: Policy, key: str) -> Any:
    """Note that the stub is called, and return its function or a copy of its value."""
    stub = policy.stubs[key]
    if stub is UNAVAILABLE:
        reason = (
            f"{key} was called where its stub cannot answer: in a spawned process, outside the trials of several "
            "evals, or during the import, before what the stub uses is defined. Make the stub a plain value."
        )
        block(f"{key}, out of its stub's reach", allow=None, reason=reason)
    guard.note_stub_called(guard.likely_trial(), key)
    # One trial's agent may change the value, and the next must not see that.
    return stub if callable(stub) else copy.deepcopy(stub)


def parameters_of(stub: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(stub).parameters
    except ValueError:  # Some built-in functions have no signature.
        return UNKNOWN


def case_for(stub: Callable[..., Any], key: str) -> dict[str, Any]:
    """Return the trial's case as an argument, if the stub declares one."""
    if "case" not in parameters_of(stub):
        return {}
    if not ((trial := guard.likely_trial()) and trial.case):
        reason = f"The stub for {key} takes `case`, and this call is part of no trial."
        block(f"{key}, whose stub takes the case", allow=None, reason=reason)
    return {"case": trial.case}


def arguments_for(
    stub: Callable[..., Any], given: Mapping[str, Any], defaults: Mapping[str, Any], hidden: Mapping[str, Any]
) -> dict[str, Any]:
    """Return what was given, the defaults that the stub can take, and what it names of a framework's context."""
    taken = parameters_of(stub)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    optional = {name: value for name, value in defaults.items() if takes_any or name in taken}
    return {**optional, **{name: value for name, value in hidden.items() if name in taken}, **given}


def wait_for(answer: Awaitable[Any]) -> Any:
    """Return an async stub's answer to a sync caller, whose thread may be running a loop."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def wait() -> Any:
        return await answer

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, asyncio.run, wait()).result()
