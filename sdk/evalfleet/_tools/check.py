"""Checking an eval's stubs before it runs, and putting in place those that are named by import path."""

import difflib
import logging
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from evalfleet._runtime import guard
from evalfleet._tools.paths import Target, Unresolved, divert_path, nearest, resolve
from evalfleet._tools.tool import Tool, tools
from evalfleet_core.base.checks import without_partials
from evalfleet_core.base.errors import InputError

log = logging.getLogger("evalfleet")

_TYPO_LIKENESS = 0.8
_checked: list[Mapping[str, Any]] = []
"""The last stubs to pass, since `Eval.run()` checks them twice and should warn once."""


def check_stubs(stubs: Mapping[str, Any]) -> None:
    """Refuse a stub that cannot work, and put in place those that are named by import path."""
    known = list(tools)
    for name, stub in stubs.items():
        matches = [tool for tool in known if tool.name == name]
        if not matches and "." in name:
            matches = [_by_path(name)]
        elif not matches:
            _check_unmatched(name, stubs, known)
        reasons = [tool.misfit(stub) for tool in matches]
        if reasons and all(reasons):
            raise InputError(f"The stub for {name!r} does not fit its tool: {reasons[0]}.")
    _checked[:] = [stubs]


def _by_path(path: str) -> Tool:
    try:
        target = resolve(path)
    except Unresolved as reason:
        raise InputError(
            f"The stub {path!r} names no tool, and cannot be used as an import path: {reason}."
        ) from None
    definitions = dict(_definitions(target))
    for twin in definitions.values():
        divert_path(path, twin)
    # A child process may import the function from where it is defined, and never the module that was named.
    guard.guard_paths({path, *definitions})
    return divert_path(path, target)


def _definitions(target: Target) -> Iterator[tuple[str, Target]]:
    """Yield where the function is defined. A file that is loaded under two names, such as `__main__`, defines two."""
    home = target.owner or target.fn
    inside = home.__qualname__ + (f".{target.fn.__name__}" if target.owner else "")
    file = getattr(sys.modules.get(home.__module__), "__file__", None)
    for name, module in list(sys.modules.items()):
        if file and type(module) is ModuleType and vars(module).get("__file__") == file:
            with suppress(Unresolved):
                yield f"{name}.{inside}", resolve(f"{name}.{inside}", importing=False)


def _check_unmatched(name: str, stubs: Mapping[str, Any], known: list[Tool]) -> None:
    """Refuse a stub that names no tool if it looks like a mistake. Else warn, as a factory may yet define one."""
    if path := _unmarked_function(name, stubs):
        raise InputError(
            f"The stub {name!r} names no tool. {path} is not marked with @tool, so it would run for real. "
            f"Name the stub {path!r}, or mark the function with @tool(side_effect=True)."
        )
    unstubbed = [tool.name for tool in known if tool.side_effect and tool.name not in stubs]
    if meant := difflib.get_close_matches(name, unstubbed, 1, _TYPO_LIKENESS):
        raise InputError(
            f"The stub {name!r} names no tool, and the side-effect tool {meant[0]!r} has no stub. "
            "Correct the name, or give that tool a stub too."
        )
    if not (_checked and _checked[0] is stubs):
        log.warning(
            "The stub %r names no tool that is defined so far%s. It has no effect unless a @tool of that name "
            "is defined later. Name any other function by its import path, as in 'billing.api.refund'.",
            name,
            nearest(name, [tool.name for tool in known]),
        )


def _unmarked_function(name: str, stubs: Mapping[str, Any]) -> str | None:
    """Return the path of a function of that name in the user's own code, other than a stub."""
    libraries = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    excused: list[object] = [without_partials(stub) for stub in stubs.values()]
    excused += [fn for tool in list(tools) for fn in (tool.fn, tool.wrapper())]
    for module in list(sys.modules.values()):
        fn = vars(module).get(name) if type(module) is ModuleType else None
        if (
            type(fn) is FunctionType
            and fn.__module__ == module.__name__
            and not fn.__code__.co_filename.startswith((*libraries, "<frozen"))
            and not module.__name__.startswith("evalfleet")
            and not any(fn is other for other in excused)
        ):
            return f"{module.__name__}.{name}"
    return None
