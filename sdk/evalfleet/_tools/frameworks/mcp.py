"""The adapter for MCP's client session, in which every framework's MCP calls end, over any transport."""

import json
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from evalfleet._boundary.path import mcp_calls_under_way
from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import scope
from evalfleet._tools import known
from evalfleet._tools.calls import Call
from evalfleet._tools.defaults import schema_defaults
from evalfleet_core.base.errors import SideEffectBlocked
from evalfleet_core.base.values import jsonable, real_error

_MAX_PAGES = 100

_listed: "weakref.WeakKeyDictionary[Any, dict[str, dict[str, Any]]]" = weakref.WeakKeyDictionary()
"""Each session's tools by name, as the protocol spells them, which the library's versions do not."""
_in_call_tool: ContextVar[bool] = ContextVar("evalfleet.mcp", default=False)


def install() -> None:
    session = sys.modules["mcp.client.session"].ClientSession
    patches.wrap(session, "call_tool", _call_tool)
    patches.wrap(session, "send_request", _send_request)
    patches.wrap(session, "list_tools", _list_tools)
    patches.on_removal(_listed.clear)
    known.recognise(_types().Tool, lambda tool: known.FrameworkTool(tool.name))


def _types() -> Any:
    return sys.modules["mcp.client.session"].types


def _on_the_wire(model: Any) -> dict[str, Any]:
    return dict(model.model_dump(by_alias=True, mode="json", exclude_none=True))


async def _list_tools(list_tools: Callable[..., Any], session: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = await list_tools(session, *args, **kwargs)
    _listed.setdefault(session, {}).update({tool.name: _on_the_wire(tool) for tool in result.tools})
    known.seen_names.update(tool.name for tool in result.tools)
    return result


async def _described(session: Any, name: str) -> dict[str, Any]:
    """Return what the server says of a tool. The agent may never have asked, or may have before the eval."""
    cursor = None
    for _ in range(_MAX_PAGES):
        if name in _listed.get(session, ()):
            break
        page = await session.list_tools(
            params=_types().PaginatedRequestParams(cursor=cursor) if cursor else None
        )
        if not (cursor := _on_the_wire(page).get("nextCursor")):
            break
    return _listed.get(session, {}).get(name, {})


async def _call_tool(
    call_tool: Callable[..., Any], session: Any, name: str, arguments: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return await _guarded(
        session, name, arguments, lambda: call_tool(session, name, arguments, *args, **kwargs)
    )


async def _send_request(
    send: Callable[..., Any], session: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Take a call that is sent without `call_tool`, as one that runs as a task is."""
    message = getattr(request, "root", request)
    if message.method != "tools/call" or _in_call_tool.get():
        return await send(session, request, *args, **kwargs)
    params = _on_the_wire(message)["params"]
    return await _guarded(
        session, params["name"], params.get("arguments"), lambda: send(session, request, *args, **kwargs)
    )


async def _guarded(session: Any, name: str, arguments: Any, send: Callable[[], Any]) -> Any:
    if (policy := guard.policy()) is None:
        return await send()
    tool, given = await _described(session, name), dict(arguments or {})
    with Call("mcp", name, given, schema_defaults(tool.get("inputSchema"))).enter() as call:
        if call.stubbed:
            return _types().CallToolResult.model_validate(await _stubbed(call, tool, given))
        is_read_only = tool.get("annotations", {}).get("readOnlyHint") is True
        if not (is_read_only or scope.get().allowed or policy.allow.everything):
            call.refuse("MCP tool", name)
        token = _in_call_tool.set(True)
        mcp_calls_under_way.append(name)
        try:
            result = await send()
        finally:
            mcp_calls_under_way.remove(name)
            _in_call_tool.reset(token)
        wire = _on_the_wire(result)
        if wire.get("isError"):
            call.fail(str(_value(wire)))
        return call.keep(result, lambda _: _value(wire))


async def _stubbed(call: Call, tool: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the stub's answer as a server would send it."""
    try:
        value = await call.answer_async(given, {})
    except SideEffectBlocked:
        raise
    except Exception as error:
        call.fail(real_error(error))
        return {"content": [{"type": "text", "text": str(error)}], "isError": True}
    if isinstance(value, _types().CallToolResult):
        return _on_the_wire(value)
    plain = jsonable(value)
    result: dict[str, Any] = {
        "content": [{"type": "text", "text": plain if isinstance(plain, str) else json.dumps(plain)}]
    }
    if list(tool.get("outputSchema", {}).get("properties", ())) == ["result"]:
        result["structuredContent"] = {"result": plain}
    elif isinstance(plain, dict):
        result["structuredContent"] = plain
    return result


def _value(result: dict[str, Any]) -> Any:
    """Return what a tool gave, without the protocol's wrapping. A server puts what is no object under `result`."""
    if (structured := result.get("structuredContent")) is not None:
        return (
            structured["result"]
            if isinstance(structured, dict) and list(structured) == ["result"]
            else structured
        )
    parts = [part.get("text", part) for part in result.get("content", ())]
    return parts[0] if len(parts) == 1 else parts
