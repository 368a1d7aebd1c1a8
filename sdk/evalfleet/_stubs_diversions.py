"""Making a side-effect tool of a function that a stub names by its import path.

A diversion is never undone, because a thread that a trial left behind must stay guarded. A call that no eval
concerns goes to the function's own code.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from evalfleet import _guard
from evalfleet._stubs_paths import Target, copy_of, divert
from evalfleet._tool import Tool, stub_paths, surroundings, tools

_diversions: "dict[FunctionType, _Diversion]" = {}


def stand_in(path: str, target: Target) -> Tool:
    """Divert the function, if that is not yet done, and give the tool that answers for this path."""
    if target.fn not in _diversions:
        _diversions[target.fn] = _Diversion(target.fn)
    return _diversions[target.fn].add(path, target)


class _Diversion:
    def __init__(self, fn: FunctionType) -> None:
        self._original = copy_of(fn)
        self._name = next((tool.name for tool in list(tools) if tool.wrapper() is fn), fn.__name__)
        self._routes: dict[str, tuple[Target, Callable[..., Any]]] = {}
        divert(fn, self._answer)

    def add(self, path: str, target: Target) -> Tool:
        # A decorator's wrapper is often a plain function that passes a coroutine on.
        is_async = any(map(inspect.iscoroutinefunction, (self._original, inspect.unwrap(self._original))))
        tool = Tool(self._original, self._name, True, path, is_async, is_method=target.owner is not None)
        self._routes = {**self._routes, path: (target, tool.wrap())}
        stub_paths.setdefault(target.fn, set()).add(path)
        return tool

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        routes = {path: call for path, (target, call) in self._routes.items() if target.covers(args)}
        trial, stubs = surroundings()
        # A call that has no stubs at hand is blocked by the tool, since it may be some trial's.
        for path in (*stubs, *(() if trial else _guard.paths.copy())):
            if path in routes:
                return routes[path](*args, **kwargs)
        return self._original(*args, **kwargs)
