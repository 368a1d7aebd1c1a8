"""The `@tool` decorator, and answering a tool's call with its stub."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast, overload

from evalfleet._runtime import guard
from evalfleet._runtime.trial import Trial
from evalfleet._tools import stubs
from evalfleet._tools.calls import Call
from evalfleet._tools.signatures import Args, Kwargs, Parameters
from evalfleet_core.base.checks import is_async
from evalfleet_core.base.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])

tools: weakref.WeakSet["Tool"] = weakref.WeakSet()
"""The tools that are marked with `@tool`."""
keys_of: dict[Callable[..., Any], set[str]] = {}
"""The entries of `stubs` and `allow` that have named a function."""


@overload
def tool(fn: F, /) -> F: ...
@overload
def tool(*, side_effect: bool = False, name: str | None = None) -> Callable[[F], F]: ...
def tool(
    fn: F | None = None, /, *, side_effect: bool = False, name: str | None = None
) -> F | Callable[[F], F]:
    """Record and trace this function's calls during an eval. Outside one it is an ordinary function.

    With `side_effect=True` its body runs in an eval only if `allow` names it. Otherwise the call gets the eval's
    stub for it, or raises `SideEffectBlocked` and makes the trial `blocked`.
    `name` replaces the function's own in stubs and records.
    """

    def decorate(fn: F) -> F:
        if not inspect.isroutine(fn) or isinstance(fn, staticmethod | classmethod):
            raise InputError(f"@tool takes a function, not {fn!r}. Put it directly above the `def`.")
        return cast(F, Tool(fn, name or fn.__name__, side_effect).wrap())

    return decorate if fn is None else decorate(fn)


class Tool:
    """A function whose calls are recorded and may be stubbed. One that is not marked has the `key` that named it."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        side_effect: bool,
        key: str | None = None,
        is_async: bool = False,
        is_method: bool = False,
    ) -> None:
        self.fn = fn
        self.name = name
        self.side_effect = side_effect
        self.key = key
        self.is_async = is_async or inspect.iscoroutinefunction(fn)
        self.wrapper: Callable[[], object] = lambda: None
        self.parameters = Parameters(fn, is_method)
        self.defaults = self.parameters.defaults
        if key is None:
            tools.add(self)

    def wrap(self, origin: object = None) -> Callable[..., Any]:
        """Return the function that stands for this one. `origin` is the function that `fn` is a copy of."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if not guard.is_on():
                return self.fn(*args, **kwargs)
            with self._call(origin, args, kwargs).enter() as made:
                return made.keep(self._answer(made, args, kwargs))

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            if not guard.is_on():
                return await self.fn(*args, **kwargs)
            with self._call(origin, args, kwargs).enter() as made:
                result = self._answer(made, args, kwargs)
                return made.keep(await result if inspect.isawaitable(result) else result)

        wrapper = functools.wraps(self.fn)(call_async if self.is_async else call)
        self.wrapper = weakref.ref(wrapper)
        return wrapper

    def misfit(self, stub: Any) -> str | None:
        """Say why the stub could not answer every call to this tool, if it could not."""
        if callable(stub) and is_async(stub) and not self.is_async:
            return "the stub is async and the tool is not"
        return self.parameters.misfit(stub)

    def _call(self, origin: object, args: Args, kwargs: Kwargs) -> Call:
        parameters = self.parameters
        named = parameters.visible(parameters.named(args[parameters.skipped :], kwargs))
        if self.key:
            return Call("held", self.name, named, parameters.defaults, [self.key], [origin])
        keys = [self.name, *keys_of.get(self.fn, ())]
        return Call("marked", self.name, named, parameters.defaults, keys, [self.fn])

    def _answer(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        if not call.stubbed:
            if self.side_effect and not call.is_allowed:
                call.refuse("The side-effect tool", self.name)
            return self.fn(*args, **kwargs)
        stub, key = call.stub()
        if not callable(stub):
            return stub
        case = stubs.case_for(stub, key) if self.parameters.leaves_case_to(stub) else {}
        args, kwargs = self.parameters.for_stub(stub, args[self.parameters.skipped :], kwargs)
        return stub(*args, **kwargs, **case)


def current_stubs() -> tuple[Trial | None, Mapping[str, Any]]:
    policy = guard.policy()
    return guard.likely_trial(), policy.stubs if policy else {}
