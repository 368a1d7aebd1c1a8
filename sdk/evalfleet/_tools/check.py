"""Checking an eval's stubs before it runs, and taking hold of the functions that they and `allow` name."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from evalfleet._boundary.policy import Policy, is_url_key
from evalfleet._tools import holds, stubs
from evalfleet._tools.calls import aliases
from evalfleet._tools.known import FrameworkTool, as_framework_tool, framework_tools
from evalfleet._tools.paths import Found, Target, Unresolved, nearest, resolve
from evalfleet._tools.project import Project
from evalfleet._tools.signatures import Parameters
from evalfleet._tools.tool import tools
from evalfleet_core.base.checks import without_partials
from evalfleet_core.base.errors import InputError

_TYPO_LIKENESS = 0.8
_SURE_TYPO_LIKENESS = 0.9
"""A framework's tool may be harmless and have no stub, while an MCP server has one of a like name."""


def check_stubs(given: Mapping[str, Any]) -> None:
    """Refuse a stub that cannot work, and take hold of the functions that the others name."""
    Policy(given)
    finder = _Finder(given)
    for key, stub in given.items():
        if is_url_key(key):
            reasons = [_misfit_for_requests(stub)]
        elif not (reasons := finder.hold_named(key, stub) or finder.hold_path(key, stub)):
            finder.check_unmatched(key)
        if reasons and all(reasons):
            raise InputError(f"The stub for {key!r} does not fit its tool: {reasons[0]}.")


def policy_of(given: Mapping[str, Any], allow: Iterable[str], *, reading: bool = False) -> Policy:
    """Return an eval's policy, and take hold of the functions that `allow` names. Another word may be a host."""
    policy = Policy(given, allow, reading=reading)
    names = policy.allow.names - given.keys()
    finder = _Finder(given) if names else None
    for name in names:
        if finder and not finder.hold_named(name, None) and "." in name:
            holds.hold_when_defined({name: {name}})
    return policy


def _misfit_for_requests(stub: Any) -> str | None:
    if not callable(stub) or (taken := stubs.parameters_of(stub)) is stubs.UNKNOWN:
        return None
    try:
        inspect.signature(stub).bind(None, **({"case": None} if "case" in taken else {}))
    except TypeError as error:
        return f"it is called with the request, and takes {inspect.signature(stub)}: {error}"
    return None


class _Finder:
    """The search for what keys name. `hold_*` say for each tool that they find why the stub does not fit, or None."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._stubs = given
        self._marked = list(tools)
        self._of_frameworks = framework_tools()
        self._project = Project()

    def hold_named(self, name: str, stub: Any) -> list[str | None]:
        reasons = [tool.misfit(stub) for tool in self._marked if tool.name == name]
        for tool in (tool for tool in self._of_frameworks if tool.name == name):
            # The project may also call the function itself. One of another name may serve several tools.
            for fn in () if reasons and self._is_marked(tool) else tool.functions:
                if type(fn) is FunctionType and fn.__name__ == name and not self._is_a_stub(fn):
                    holds.hold(name, Target(fn, None))
            reasons += _misfits(tool, stub)
        if reasons or not name.isidentifier():
            return reasons
        paths = [path for path in self._project.functions_named(name) if not self._is_excused(path)]
        if len(paths) > 1 and self._project.uses_mcp():  # It may be a server's tool that is meant.
            return []
        if len(paths) > 1:
            raise InputError(
                f"{name!r} names several functions: {', '.join(paths)}. Give the import path of each that is meant."
            )
        return [
            holds.hold(name, target).misfit(stub) for path in paths for target in self._targets(name, path)
        ]

    def hold_path(self, path: str, stub: Any) -> list[str | None]:
        if "." not in path:
            return []
        try:
            found = resolve(path)
            if not (tool := as_framework_tool(found.value)):
                return [holds.hold(path, target, path).misfit(stub) for target in found.targets()]
        except Unresolved as reason:
            # An MCP tool's name may have dots.
            if reason.names_no_module and self._project.uses_mcp():
                return [None]
            raise InputError(
                f"The stub {path!r} names no tool, and cannot be used as an import path: {reason}."
            ) from None
        aliases.setdefault(tool.name, {})[path] = tool.functions
        for fn in tool.functions:
            if type(fn) is FunctionType and fn.__name__ == found.name:
                holds.hold(path, Target(fn, None), path)
        return _misfits(tool, stub)

    def check_unmatched(self, name: str) -> None:
        """Refuse a stub that names no tool so far, unless a trial may yet bring one."""
        others = {tool.name for tool in self._of_frameworks} - self._stubs.keys()
        marked = {tool.name for tool in self._marked if tool.side_effect} - self._stubs.keys()
        for kind, names, likeness in (
            ("side-effect tool", marked, _TYPO_LIKENESS),
            ("tool", others, _SURE_TYPO_LIKENESS),
        ):
            if meant := difflib.get_close_matches(name, names, 1, likeness):
                raise InputError(
                    f"The stub {name!r} names no tool, and the {kind} {meant[0]!r} has no stub. "
                    "Correct the name, or give that tool a stub too."
                )
        if not self._project.may_yet_have_tool(name):
            known = [*(tool.name for tool in self._marked), *others, *self._project.function_names()]
            raise InputError(
                f"The stub {name!r} can match nothing: the project has no tool or function of that name"
                f"{nearest(name, known)}. Name a library's function by its import path, as in 'billing.api.refund'."
            )

    def _is_marked(self, tool: FrameworkTool) -> bool:
        return any(marked.wrapper() in tool.functions for marked in self._marked)

    def _is_a_stub(self, fn: object) -> bool:
        inner = [without_partials(stub) for stub in self._stubs.values()]
        return any(fn is getattr(stub, "__func__", stub) for stub in inner if inspect.isroutine(stub))

    def _is_excused(self, path: str) -> bool:
        """Say whether a function is a stub itself, or is not there although its module is."""
        try:
            return any(self._is_a_stub(target.fn) for target in resolve(path, importing=False).targets())
        except Unresolved:
            return self._project.is_loaded(path)

    def _targets(self, name: str, path: str) -> list[Target]:
        try:
            found: Found = resolve(path)
        except Unresolved as reason:
            raise InputError(f"{name!r} names {path}, which cannot be reached: {reason}.") from None
        with suppress(Unresolved):
            return found.targets()
        return []


def _misfits(tool: FrameworkTool, stub: Any) -> list[str | None]:
    return [Parameters(fn).misfit(stub) for fn in tool.functions] or [None]
