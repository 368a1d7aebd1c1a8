"""The `@tool` decorator, and answering a tool's call with its stub."""

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast, overload

from evalfleet._declare.case import Case
from evalfleet._runtime import guard
from evalfleet._runtime.trial import Trial, current_trial
from evalfleet._tools.defaults import signature_defaults
from evalfleet_core.base.checks import is_async
from evalfleet_core.base.errors import InputError, SideEffectBlocked
from evalfleet_core.base.values import describe_error, storable
from evalfleet_core.model.results import ToolCall

F = TypeVar("F", bound=Callable[..., Any])
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_Keep = Callable[[Any], Any]
"""A function that records a call's result and returns it."""

tools: weakref.WeakSet["Tool"] = weakref.WeakSet()
"""The tools that are marked with `@tool`."""
stub_paths: dict[Callable[..., Any], set[str]] = {}
"""The import paths by which stubs have named a function."""


@overload
def tool(fn: F, /) -> F: ...
@overload
def tool(*, side_effect: bool = False, name: str | None = None) -> Callable[[F], F]: ...
def tool(
    fn: F | None = None, /, *, side_effect: bool = False, name: str | None = None
) -> F | Callable[[F], F]:
    """Record and trace this function's calls during an eval. Outside one it is an ordinary function.

    With `side_effect=True` its body never runs in an eval: the call gets the eval's stub for it, or raises
    `SideEffectBlocked` and makes the trial `blocked`. `name` replaces the function's own in stubs and records.
    """

    def decorate(fn: F) -> F:
        if not inspect.isroutine(fn) or isinstance(fn, staticmethod | classmethod):
            raise InputError(f"@tool takes a function, not {fn!r}. Put it directly above the `def`.")
        return cast(F, Tool(fn, name or fn.__name__, side_effect).wrap())

    return decorate if fn is None else decorate(fn)


class Tool:
    """A function whose calls are recorded and may be stubbed. One that is not marked has its stub's `path`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        side_effect: bool,
        path: str | None = None,
        is_async: bool = False,
        is_method: bool = False,
    ) -> None:
        self.fn = fn
        self.name = name
        self.side_effect = side_effect
        self.path = path
        self.is_async = is_async or inspect.iscoroutinefunction(fn)
        self.wrapper: Callable[[], object] = lambda: None
        signature = inspect.signature(fn)
        parameters = list(signature.parameters.values())
        # A method's `self` is no argument of the model's, so neither the record nor the stub gets it.
        self.skipped = 1 if is_method or (parameters and parameters[0].name in ("self", "cls")) else 0
        kept = [p for i, p in enumerate(parameters) if i >= self.skipped or p.kind is p.VAR_POSITIONAL]
        self.signature = signature.replace(parameters=kept)
        self.defaults = signature_defaults(self.signature)
        if path is None:
            tools.add(self)

    def wrap(self) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._answering(args, kwargs) as (answer, keep):
                return keep(answer())

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with self._answering(args, kwargs) as (answer, keep):
                result = answer()
                return keep(await result if inspect.isawaitable(result) else result)

        wrapper = functools.wraps(self.fn)(call_async if self.is_async else call)
        self.wrapper = weakref.ref(wrapper)
        return wrapper

    def misfit(self, stub: Any) -> str | None:
        """Say why the stub could not answer every call to this tool, if it could not."""
        if not callable(stub):
            return None
        if is_async(stub) and not self.is_async:
            return "the stub is async and the tool is not"
        parameters = self.signature.parameters.values()
        args = tuple(None for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        kwargs = {p.name: None for p in parameters if p.kind is p.KEYWORD_ONLY}
        try:
            args, kwargs = self._stub_arguments(stub, args, kwargs, None)
            inspect.signature(stub).bind(*args, **kwargs)
        except TypeError as error:
            taken = ", ".join(self.signature.parameters)
            return f"the tool takes ({taken}), and the stub {inspect.signature(stub)}: {error}"
        return None

    @contextmanager
    def _answering(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[Callable[[], Any], _Keep]]:
        """Yield what answers the call, and what records its result."""
        trial, stubs = current_stubs()
        key, given = self._stub_name(stubs), args[self.skipped :]
        has_stub = key in stubs
        stubbed = has_stub and (trial is not None or not self._gives_case(stubs[key]))
        blocked = not stubbed and (has_stub or (self.side_effect and guard.is_on()))

        def answer() -> Any:
            if stubbed:
                return self._call_stub(stubs[key], given, kwargs, trial.case if trial else None)
            if has_stub:
                raise SideEffectBlocked(
                    f"The stub for {key} takes `case`, and this call is part of no trial."
                )
            if blocked:
                reason = f"{key} has side effects and no stub here. Add one to the eval's stubs=."
                if trial is not None:
                    trial.impose("blocked", reason)
                raise SideEffectBlocked(reason)
            return self.fn(*args, **kwargs)

        if trial is None:
            yield answer, lambda result: result
            return
        call: ToolCall = {
            "name": self.name,
            "args": _copy(self._arguments(given, kwargs)),
            "result": None,
            "error": "The call had not returned when the agent ended.",
            "stubbed": stubbed,
        }
        if self.defaults:
            call["defaults"] = _copy(self.defaults)
        with _recording(trial, call, blocked) as keep:
            yield answer, keep

    def _stub_name(self, stubs: Mapping[str, Any]) -> str:
        if self.path is None and stub_paths and self.name not in stubs:
            return next((path for path in stub_paths.get(self.fn, ()) if path in stubs), self.name)
        return self.path or self.name

    def _arguments(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        try:
            return _named_arguments(self.signature.bind(*args, **kwargs))
        except TypeError:
            # A call with the wrong arguments is evidence too. The tool itself will raise.
            return dict(zip(self.signature.parameters, args, strict=False)) | kwargs

    def _call_stub(self, stub: Any, args: Args, kwargs: Kwargs, case: Case | None) -> Any:
        if not callable(stub):
            # One trial's agent may change the value, and the next must not see that.
            return copy.deepcopy(stub)
        args, kwargs = self._stub_arguments(stub, args, kwargs, case)
        return stub(*args, **kwargs)

    def _gives_case(self, stub: Any) -> bool:
        """Say whether the stub is to be given the trial's case. A tool's own `case` parameter comes first."""
        wants_case = callable(stub) and "case" in inspect.signature(stub).parameters
        return wants_case and "case" not in self.signature.parameters

    def _stub_arguments(
        self, stub: Any, args: Args, kwargs: Kwargs, case: Case | None
    ) -> tuple[Args, Kwargs]:
        """Return the arguments by name and with the tool's defaults, unless either takes some only by position."""
        extra = {"case": case} if self._gives_case(stub) else {}
        parameters = (*inspect.signature(stub).parameters.values(), *self.signature.parameters.values())
        if any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY) for p in parameters):
            return args, kwargs | extra
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return (), _named_arguments(bound) | extra


def current_stubs() -> tuple[Trial | None, Mapping[str, Any]]:
    """Return the caller's trial and stubs. A thread that no trial started gets the only ones that it can mean."""
    if trial := current_trial():
        return trial, trial.stubs
    if run := guard.sole_run():
        trials = list(run.trials)
        return trials[0] if len(trials) == 1 else None, run.stubs
    return None, {}


def _copy(value: Any) -> Any:
    """Copy the value as it is now, whole."""
    return storable(value, sys.maxsize).value


@contextmanager
def _recording(trial: Trial, call: ToolCall, blocked: bool) -> Iterator[_Keep]:
    from evalfleet_core.traces import attributes as attrs

    def keep(result: Any) -> Any:
        call["result"], call["error"] = _copy(result), None
        span.set_attribute(attrs.OUTPUT, attrs.stored_payload(call["result"]))
        return result

    attributes: dict[str, Any] = {
        attrs.TYPE: "tool",
        attrs.TOOL_NAME: call["name"],
        attrs.INPUT: attrs.stored_payload(call["args"]),
        attrs.STUBBED: call["stubbed"],
    }
    if blocked:
        attributes[attrs.BLOCKED] = True
    index = trial.record(call)
    with trial.tracer.start_as_current_span(call["name"], attributes=attributes) as span:
        try:
            yield keep
        except BaseException as error:
            call["error"] = describe_error(error)
            raise
        finally:
            if index is not None:
                trial.on_call(index, call)


def _named_arguments(bound: inspect.BoundArguments) -> dict[str, Any]:
    """Return a call's arguments by name, as a model would give them."""
    named = dict(bound.arguments)
    for parameter in bound.signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            named.update(named.pop(parameter.name, {}))
    return named
