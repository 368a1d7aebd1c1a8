"""A tool's parameters: those that a model fills, and those that `self` or a framework's context take."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from evalfleet._tools import stubs
from evalfleet._tools.defaults import signature_defaults

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_CONTEXT = re.compile(
    r"RunContext|ToolContext|ToolRuntime|Injected[A-Z]|RunnableConfig|CallbackManager|mcp\.\S*Context"
)


def _annotation(fn: Callable[..., Any], parameter: inspect.Parameter) -> str:
    """Return a parameter's annotation as text. One that is text already may be the name of an alias."""
    names, given = getattr(inspect.unwrap(fn), "__globals__", {}), parameter.annotation
    return str(names.get(given, given) if isinstance(given, str) else given)


class Parameters:
    """The parameters of a tool's function."""

    def __init__(self, fn: Callable[..., Any], is_method: bool = False) -> None:
        try:
            signature = inspect.signature(fn)
        except ValueError:  # Some built-in functions have no signature.
            signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = list(signature.parameters.values())
        # A method's `self` is no argument of the model's, so neither the record nor the stub gets it.
        self.skipped = 1 if is_method or (parameters and parameters[0].name in ("self", "cls")) else 0
        kept = [p for i, p in enumerate(parameters) if i >= self.skipped or p.kind is p.VAR_POSITIONAL]
        self.signature = signature.replace(parameters=kept)
        self.hidden = {p.name for p in kept if _CONTEXT.search(_annotation(fn, p))}
        self.defaults = self.visible(signature_defaults(self.signature))

    def visible(self, named: Mapping[str, Any]) -> Kwargs:
        return {name: value for name, value in named.items() if name not in self.hidden}

    def named(self, args: Args, kwargs: Kwargs, *, with_defaults: bool = False) -> Kwargs:
        """Return a call's arguments by name. `args` lacks `self`."""
        if not (args or with_defaults):  # As a model calls a tool.
            return {name: kwargs[name] for name in self.signature.parameters if name in kwargs} | kwargs
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError:
            if with_defaults:
                raise
            # A call with the wrong arguments is evidence too. The tool itself will raise.
            return dict(zip(self.signature.parameters, args, strict=False)) | kwargs
        if with_defaults:
            bound.apply_defaults()
        named = dict(bound.arguments)
        for parameter in self.signature.parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                named.update(named.pop(parameter.name, {}))
        return named

    def for_stub(self, stub: Callable[..., Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return the arguments by name and with the tool's defaults, unless either takes some only by position."""
        parameters = (*stubs.parameters_of(stub).values(), *self.signature.parameters.values())
        if any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY) for p in parameters):
            return args, kwargs
        named = self.named(args, kwargs, with_defaults=True)
        return (), stubs.arguments_for(stub, self.visible(named), {}, named)

    def leaves_case_to(self, stub: Callable[..., Any]) -> bool:
        """Say whether the stub is to be given the trial's case. A tool's own `case` parameter comes first."""
        return "case" in stubs.parameters_of(stub) and "case" not in self.signature.parameters

    def misfit(self, stub: Any) -> str | None:
        """Say why the stub could not take every call's arguments, if it could not."""
        if not (callable(stub) and stubs.parameters_of(stub) is not stubs.UNKNOWN):
            return None
        parameters = self.signature.parameters.values()
        args = tuple(None for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        args, kwargs = self.for_stub(
            stub, args, {p.name: None for p in parameters if p.kind is p.KEYWORD_ONLY}
        )
        # What else a tool with `**kwargs` is given, only its schema says.
        is_open = any(p.kind is p.VAR_KEYWORD for p in parameters)
        bind = inspect.signature(stub).bind_partial if is_open else inspect.signature(stub).bind
        try:
            bind(*args, **kwargs, **({"case": None} if self.leaves_case_to(stub) else {}))
        except TypeError as error:
            taken = ", ".join(self.visible(self.signature.parameters))
            return f"the tool takes ({taken}), and the stub {inspect.signature(stub)}: {error}"
        return None
