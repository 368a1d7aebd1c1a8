"""Standing a stub in for a tool."""

import copy
import inspect
from collections.abc import Mapping
from inspect import Parameter, Signature
from typing import Any

from evalfleet._declare.case import Case
from evalfleet_core.base.checks import is_async


def call_stub(
    stub: Any, signature: Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any], case: Case | None
) -> Any:
    """Answer a call to the tool with this signature."""
    if not callable(stub):
        # One trial's agent may change the value, and the next must not see that.
        return copy.deepcopy(stub)
    args, kwargs = _stub_arguments(stub, signature, args, kwargs, case)
    return stub(*args, **kwargs)


def wants_case(stub: Any, signature: Signature) -> bool:
    """A tool's own parameter of that name comes first."""
    return (
        callable(stub) and "case" in inspect.signature(stub).parameters and "case" not in signature.parameters
    )


def misfit(stub: Any, signature: Signature, tool_is_async: bool) -> str | None:
    """Why the stub could not answer every call to the tool, if it could not."""
    if not callable(stub):
        return None
    if is_async(stub) and not tool_is_async:
        return "the stub is async and the tool is not"
    parameters = signature.parameters.values()
    args = tuple(None for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    kwargs: Mapping[str, Any] = {p.name: None for p in parameters if p.kind is p.KEYWORD_ONLY}
    try:
        args, kwargs = _stub_arguments(stub, signature, args, kwargs, None)
        inspect.signature(stub).bind(*args, **kwargs)
    except TypeError as error:
        return f"the tool takes ({', '.join(signature.parameters)}), and the stub {inspect.signature(stub)}: {error}"
    return None


def named_arguments(bound: inspect.BoundArguments) -> dict[str, Any]:
    """A call's arguments by name, as a model would give them."""
    named = dict(bound.arguments)
    for parameter in bound.signature.parameters.values():
        if parameter.kind is Parameter.VAR_KEYWORD:
            named.update(named.pop(parameter.name, {}))
    return named


def _stub_arguments(
    stub: Any, signature: Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any], case: Case | None
) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """By name and with the tool's defaults, unless either side can only take them as they were given."""
    extra = {"case": case} if wants_case(stub, signature) else {}
    parameters = (*inspect.signature(stub).parameters.values(), *signature.parameters.values())
    if any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY) for p in parameters):
        return args, {**kwargs, **extra}
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return (), named_arguments(bound) | extra
