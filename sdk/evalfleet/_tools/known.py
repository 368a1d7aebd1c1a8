"""The names of the tools that this process knows."""

from collections.abc import Mapping
from typing import Any

from evalfleet._tools.tool import tools


def known_tools(stubs: Mapping[str, Any]) -> set[str]:
    """Return the names under which calls would be recorded."""
    return {tool.name for tool in list(tools)} | {key.rpartition(".")[2] for key in stubs if " " not in key}
