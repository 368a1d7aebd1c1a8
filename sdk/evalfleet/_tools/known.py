"""The tools that this process knows: the marked ones, the frameworks' and those that MCP servers have listed."""

import gc
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from evalfleet._boundary.policy import is_url_key
from evalfleet._runtime.patches import patches
from evalfleet._tools import holds
from evalfleet._tools.calls import aliases
from evalfleet._tools.tool import tools


class FrameworkTool(NamedTuple):
    """A tool whose calls an adapter sees."""

    name: str
    functions: tuple[Any, ...] = ()
    """The user's functions behind it, where there are any."""


Reader = Callable[[Any], FrameworkTool | None]

seen_names: set[str] = set()
_readers: dict[type, Reader] = {}


def recognise(kind: type, reader: Reader) -> None:
    """Have the instances of a framework's class count as tools."""
    _readers[kind] = reader
    for found in (_readers, seen_names, aliases):
        patches.on_removal(found.clear)


def as_framework_tool(value: object) -> FrameworkTool | None:
    reader = next((_readers[kind] for kind in type(value).__mro__ if kind in _readers), None)
    with suppress(AttributeError):  # Another thread is still building it.
        return reader(value) if reader else None
    return None


def framework_tools() -> list[FrameworkTool]:
    """Find every such tool that exists. No framework lists them, and they may be older than the guard."""
    if not _readers:
        return []
    kinds, pending = {}, list(_readers)
    while pending:
        kind = pending.pop()
        kinds[id(kind)] = kind
        pending += type.__subclasses__(kind)
    # An instance refers to its class. Holding every object instead would break a tuple that another thread is making.
    instances = [each for each in gc.get_referrers(*kinds.values()) if id(type(each)) in kinds]
    found = [tool for each in instances if (tool := as_framework_tool(each))]
    seen_names.update(tool.name for tool in found)
    return found


def has_hold_on(name: str) -> bool:
    """Say whether a call of the tool with this name would come to its stub."""
    if name in seen_names or holds.is_held(name) or any(tool.name == name for tool in list(tools)):
        return True
    return any(tool.name == name for tool in framework_tools())


def known_tools(stubs: Mapping[str, Any]) -> set[str]:
    """Return the names under which calls would be recorded."""
    held = [*stubs, *(key for keys in list(holds.references.values()) for key in keys)]
    named = {key.rpartition(".")[2] for key in held if not is_url_key(key)}
    return {tool.name for tool in list(tools)} | seen_names | named
