"""The adapter for Inspect's tools. It records each call that Inspect logs an event for, and lets a stub answer."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from inspect_ai.tool import ToolCall, ToolDef, ToolInfo

from evalfleet._inspect import internals
from evalfleet._runtime.patches import patches
from evalfleet._runtime.trial import current_trial
from evalfleet._tools.calls import Call
from evalfleet._tools.known import FrameworkTool, recognise


@patches.once
def install() -> None:
    patches.wrap(internals.call_tools, "call_tool", _call_tool)
    recognise(ToolInfo, lambda tool: FrameworkTool(tool.name))


async def _call_tool(
    call_tool: Callable[..., Any],
    tools: list[ToolDef],
    message: str,
    message_id: str | None,
    asked: ToolCall,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if current_trial() is None:
        return await call_tool(tools, message, message_id, asked, *args, **kwargs)
    call = Call("framework", asked.function, asked.arguments, {})
    if call.stubbed:
        tools = [_stubbed(tool, call) if tool.name == asked.function else tool for tool in tools]
    with call.enter():
        called = await call_tool(tools, message, message_id, asked, *args, **kwargs)
        call.keep(called.result, _shown)
        return called


def _stubbed(tool: ToolDef, call: Call) -> ToolDef:
    @functools.wraps(tool.tool)
    async def answer(**arguments: Any) -> Any:
        return await call.answer_async(arguments, {})

    stubbed = copy.copy(tool)
    stubbed.tool = answer
    return stubbed


def _shown(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(_shown, result))
    kind = getattr(result, "type", None) if type(result).__name__.startswith("Content") else None
    return result if kind is None else result.text if kind == "text" else f"[{kind}]"
