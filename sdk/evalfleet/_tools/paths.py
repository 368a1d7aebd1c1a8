"""Finding a function by its import path, and diverting its calls.

The function's code is replaced, not the names that refer to it. So a diversion reaches every reference,
whenever it was taken: an import by name, a bound method, a partial, an entry in a framework's table of tools.

A diversion is one of the patches, so it lasts while any thread that a trial left behind is running. Meanwhile
a call that no eval concerns goes to the function's own code.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._tools.signatures import Args, Kwargs
from evalfleet._tools.tool import Tool, keys_of, tools
from evalfleet_core.base.checks import quote

Answer = Callable[[Args, Kwargs], Any]

_NO_MODULE = "there is no module"
_CALL = "'answer'.__call__(args, kwargs)"
_KINDS = {
    0: ("def", f"return {_CALL}"),
    inspect.CO_COROUTINE: ("async def", f"return await {_CALL}"),
    inspect.CO_GENERATOR: ("def", f"return (yield from {_CALL})"),
    inspect.CO_ASYNC_GENERATOR: ("async def", f"async for item in {_CALL}: yield item"),
}
_WRAPPED = ("func", "coroutine", "function", "fn", "__wrapped__", "on_invoke_tool")
"""The attributes in which frameworks' tools, partials and caches keep their function."""
_TEMPLATE = """
def make({cells}):
    {define} diverted(*args, **kwargs):
        if False: [{cells}]
        {body}
    return diverted
"""


class Unresolved(Exception):
    """An import path names no Python function. The message is a clause that says why."""

    @property
    def names_no_module(self) -> bool:
        return str(self).startswith(_NO_MODULE)


class Target(NamedTuple):
    """The function that an import path names."""

    fn: Any
    """A Python function. mypy would take a field of that type for a method."""
    owner: type | None
    """For a method, the class through which it was named. Other classes that inherit it are not meant."""

    def covers(self, args: Args) -> bool:
        if self.owner is None or not args:
            return True
        return self.owner in (args[0] if isinstance(args[0], type) else type(args[0])).__mro__


class Found(NamedTuple):
    """What an import path names, and what that is an attribute of."""

    value: Any
    parent: Any
    name: str

    def targets(self) -> list[Target]:
        """Return the function that it is, or those that it wraps. This raises `Unresolved` if there is none."""
        found = self.value
        if inspect.ismethod(found):
            bound_to = found.__self__
            targets = [Target(found.__func__, bound_to if isinstance(bound_to, type) else type(bound_to))]
        elif type(found) is FunctionType:
            is_method = (
                isinstance(self.parent, type) and inspect.getattr_static(self.parent, self.name) is found
            )
            targets = [Target(found, self.parent if is_method else None)]
        else:
            inner = (
                [] if isinstance(found, type | ModuleType) else [getattr(found, n, None) for n in _WRAPPED]
            )
            functions = [fn for fn in inner if type(fn) is FunctionType or inspect.ismethod(fn)]
            targets = [target for fn in functions for target in Found(fn, None, "").targets()]
        if not (targets := [target for target in dict.fromkeys(targets) if type(target.fn) is FunctionType]):
            raise Unresolved(
                f"it is {quote(found)}, and not a function or method written in Python. "
                "Name one that calls it, or one that it calls"
            )
        return targets


def resolve(path: str, *, importing: bool = True) -> Found:
    parts = path.split(".")
    parent: Any = None
    found: Any = None
    for end, part in enumerate(parts, 1):
        parent = found
        is_in_package = end == 1 or (isinstance(parent, ModuleType) and hasattr(parent, "__path__"))
        # A package may export a function under the name of the module that defines it.
        module = ".".join(parts[:end])
        found = _module(module, importing) if is_in_package and end < len(parts) else None
        if found is None and end == 1:
            raise Unresolved(f"{_NO_MODULE} {part!r}")
        if found is None and (found := getattr(parent, part, None)) is None:
            raise Unresolved(f"{'.'.join(parts[: end - 1])} has no {part!r}{nearest(part, dir(parent))}")
    return Found(found, parent, parts[-1])


def nearest(name: str, names: list[str]) -> str:
    import difflib

    return "".join(f"; the nearest name is {n!r}" for n in difflib.get_close_matches(name, names, 1, 0))


def _module(name: str, importing: bool) -> ModuleType | None:
    if not importing:
        return sys.modules.get(name)
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return None
        raise Unresolved(f"importing {name} raised {error!r}") from None


def _copy_of(fn: FunctionType) -> FunctionType:
    """Return a function that goes on doing what `fn` does now."""
    copy = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    attributes = dict(vars(fn))
    functools.update_wrapper(copy, fn)
    copy.__dict__ = attributes
    return copy


def _divert(fn: FunctionType, answer: Answer, undo: ExitStack) -> None:
    """Make a call of `fn` a call of `answer(args, kwargs)`. Its name, signature and kind stay."""
    old = fn.__code__
    define, body = _KINDS[old.co_flags & sum(_KINDS)]
    # A function takes only code with as many free variables as it has cells.
    cells = [f"cell{index}" for index in range(len(old.co_freevars))]
    namespace: dict[str, Any] = {}
    exec(_TEMPLATE.format(cells=", ".join(cells), define=define, body=body), namespace)
    code = namespace["make"](*cells).__code__
    if "__signature__" not in vars(fn):
        undo.callback(vars(fn).pop, "__signature__", None)
    undo.callback(setattr, fn, "__code__", old)
    fn.__signature__ = inspect.signature(fn)  # type: ignore[attr-defined]
    fn.__code__ = code.replace(
        co_consts=tuple(answer if constant == "answer" else constant for constant in code.co_consts),
        co_name=old.co_name,
        co_qualname=old.co_qualname,
        co_filename="<evalfleet stub>",
    )
    # A scorer's version is a digest of the code that it calls, which a stub must not change.
    vars(fn)["_evalfleet_code"] = fn.__code__, old
    undo.callback(vars(fn).pop, "_evalfleet_code", None)


_diversions: "dict[FunctionType, _Diversion]" = {}


def divert(key: str, target: Target) -> Tool:
    """Divert the function, if that is not yet done, and give the tool that answers for this stub or allowed name."""
    if not _diversions:
        patches.on_removal(end_diversions)
    if target.fn not in _diversions:
        _diversions[target.fn] = _Diversion(target.fn)
    return _diversions[target.fn].add(key, target)


def end_diversions() -> None:
    while _diversions:
        _diversions.popitem()[1].undo.close()
    keys_of.clear()


class _Diversion:
    """A diverted function, and the tool that answers for each key by which it was named."""

    def __init__(self, fn: FunctionType) -> None:
        self.undo = ExitStack()
        self._original = _copy_of(fn)
        self._name = next((tool.name for tool in list(tools) if tool.wrapper() is fn), fn.__name__)
        self._routes: dict[tuple[str, Target], Callable[..., Any]] = {}
        _divert(fn, self._answer, self.undo)

    def add(self, key: str, target: Target) -> Tool:
        # A decorator's wrapper is often a plain function that passes a coroutine on.
        is_async = any(map(inspect.iscoroutinefunction, (self._original, inspect.unwrap(self._original))))
        tool = Tool(self._original, self._name, False, key, is_async, is_method=target.owner is not None)
        self._routes = {**self._routes, (key, target): tool.wrap(target.fn)}
        keys_of.setdefault(target.fn, set()).add(key)
        return tool

    def _answer(self, args: Args, kwargs: Kwargs) -> Any:
        if policy := guard.policy():
            routes = {key: call for (key, target), call in self._routes.items() if target.covers(args)}
            for key in (*policy.stubs, *policy.allow.names):
                if key in routes:
                    return routes[key](*args, **kwargs)
        return self._original(*args, **kwargs)
