"""The adapter for Pydantic AI. A call is taken where it leaves the last wrapper, so prefixes and approvals apply."""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._tools.calls import Call
from evalfleet._tools.defaults import schema_defaults
from evalfleet._tools.known import FrameworkTool, recognise
from evalfleet._tools.requested import recording_loops
from evalfleet._tools.signatures import Parameters

_EXECUTED = ("function", "unapproved")
"""The kinds of tool that the agent runs. The others give its output, or are left to its caller."""

_passing: ContextVar[tuple[object, str | None]] = ContextVar("evalfleet.pydantic_ai", default=(None, None))
"""The id of the call that is passing through the toolsets, and the name that the model used, until it is taken."""


def install() -> None:
    toolsets = sys.modules["pydantic_ai.toolsets"]
    patches.wrap(toolsets.CombinedToolset, "call_tool", functools.partial(_call_tool, _source))
    patches.wrap(toolsets.WrapperToolset, "call_tool", functools.partial(_call_tool, _wrapped))
    recognise(sys.modules["pydantic_ai"].Tool, lambda tool: FrameworkTool(tool.name, (tool.function,)))
    recognise(toolsets.ToolsetTool, _offered)
    recording_loops.add("pydantic_ai.models.")


def _offered(tool: Any) -> FrameworkTool | None:
    return FrameworkTool(tool.tool_def.name) if tool.tool_def.kind in _EXECUTED else None


def _source(toolset: Any, tool: Any) -> tuple[Any, Any]:
    return tool.source_toolset, tool.source_tool


def _wrapped(toolset: Any, tool: Any) -> tuple[Any, Any]:
    return toolset.wrapped, tool


async def _call_tool(
    following: Callable[[Any, Any], tuple[Any, Any]],
    call_tool: Callable[..., Any],
    toolset: Any,
    name: str,
    tool_args: dict[str, Any],
    ctx: Any,
    tool: Any,
) -> Any:
    go_on = functools.partial(call_tool, toolset, name, tool_args, ctx, tool)
    call_id = ctx.run_id, ctx.tool_call_id
    asked_for = _passing.get()[1] if _passing.get()[0] == call_id else name
    if asked_for is None or tool.tool_def.kind not in _EXECUTED or not guard.is_on():
        return await go_on()
    toolsets, (inner, inner_tool) = sys.modules["pydantic_ai.toolsets"], following(toolset, tool)
    is_last = not isinstance(inner, toolsets.CombinedToolset | toolsets.WrapperToolset)
    token = _passing.set((call_id, None if is_last else asked_for))
    try:
        if not is_last:
            return await go_on()
        schema = getattr(getattr(inner_tool, "call_func", None), "__self__", None)
        functions = [schema.function] if hasattr(schema, "function") else []  # type: ignore[union-attr]
        defaults = schema_defaults(tool.tool_def.parameters_json_schema)
        call = Call("framework", asked_for, _as_asked(ctx, tool_args), defaults, [asked_for, name], functions)
        with call.enter():
            if not call.stubbed:
                return call.keep(await go_on())
            context = {hidden: ctx for fn in functions for hidden in Parameters(fn).hidden}
            return await call.answer_async(tool_args, context)
    finally:
        _passing.reset(token)


def _as_asked(ctx: Any, validated: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments as the model gave them, without the defaults that validation has filled in."""
    for message in reversed(ctx.messages[-2:]):
        for part in message.parts:
            if part.part_kind == "tool-call" and part.tool_call_id == ctx.tool_call_id:
                return dict(part.args_as_dict())
    return validated
