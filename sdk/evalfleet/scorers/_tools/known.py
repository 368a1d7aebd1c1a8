"""The tools that an eval is known to have: their names, the misspellings of those, and their defaults."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from evalfleet._tools.known import known_tools
from evalfleet._tools.tool import current_stubs, tools
from evalfleet.scorers._spelling import nearly


def known_names(stubs: Mapping[str, Any] | None = None) -> frozenset[str]:
    """The tools whose calls would be recorded. The stubs are by default those of the trial being scored."""
    return frozenset(known_tools(current_stubs()[1] if stubs is None else stubs))


def declared_defaults() -> dict[str, Mapping[str, Any]]:
    """The defaults of the marked tools, for calls that were only reported. Namesakes that disagree have none."""
    found: dict[str, Mapping[str, Any]] = {}
    for tool in list(tools):
        found[tool.name] = tool.defaults if found.get(tool.name, tool.defaults) == tool.defaults else {}
    return found


@functools.lru_cache(maxsize=256)
def misspelling(forbidden: frozenset[str], known: frozenset[str]) -> str | None:
    """Say which forbidden name is no known tool's but nearly is, if one is."""
    others = sorted(known - forbidden)
    for name in sorted(forbidden - known):
        for other in others:
            if nearly(name, other) or _unqualified(name) == other or _unqualified(other) == name:
                return (
                    f"forbidden_tools names {name!r}, which is no known tool, and so would always pass. "
                    f"Did you mean {other!r}? If they are two tools, add check_spelling=False."
                )
    return None


def _unqualified(name: str) -> str:
    """A tool's name without that of its server or module, as in `crm__delete` or `crm.delete`."""
    return re.split(r"__|[./:]", name)[-1]
