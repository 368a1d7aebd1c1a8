"""The path of every HTTP request: it is answered by a stub, sent, or blocked.

It is written once, as a coroutine. A sync client's adapter never suspends it, so one step runs it to its end.
"""

import inspect
from typing import Any, NoReturn

from evalfleet._boundary import origin
from evalfleet._boundary.blocks import block, general_url
from evalfleet._boundary.client import Client, Response
from evalfleet._boundary.connections import judged
from evalfleet._boundary.incoming import at_once
from evalfleet._boundary.model_call import call_model
from evalfleet._boundary.policy import Policy
from evalfleet._boundary.request import Reply, Request
from evalfleet._boundary.rules import harmless, models
from evalfleet._runtime import guard
from evalfleet._runtime.scope import scope
from evalfleet._tools import stubs
from evalfleet_core.base.values import jsonable, to_json
from evalfleet_core.secrets.headers import is_credential_header
from evalfleet_core.secrets.known import hide_headers

_MAX_STUB_BYTES = 1_000_000_000

mcp_calls_under_way: list[str] = []
"""The tools that an MCP session has let through. Its transport posts them from a task that is no trial's."""


async def pass_through(request: Request, client: Client[Response]) -> Response:
    policy = guard.policy()
    if policy is None:
        return await _send(client)
    key, endpoint = policy.stub_for(request), None
    if not key and models.has_model_path(request):
        request.body = await client.read_body()
        if trial := guard.likely_trial():
            request.parse = trial.bodies.parse
        endpoint = models.model_endpoint(request)
    if not endpoint and guard.is_own_traffic():
        return await _send(client)
    if key:
        return await client.answer(await _stubbed(policy, key, request, client))
    hide_headers((name, request.headers[name]) for name in filter(is_credential_header, request.headers))
    if endpoint:
        return await call_model(policy, endpoint, request, client)
    if harmless.is_read(request):
        return await _send(client)
    allowed = scope.get().allowed or policy.allow.covers_request(request)
    if not (allowed or request.body) and harmless.may_be_harmless(request):
        request.body = await client.read_body()
    if not (allowed or harmless.is_harmless(request) or _is_cleared_mcp_call(policy, request)):
        refuse(request)
    return await _send(client)


def pass_through_sync(request: Request, client: Client[Response]) -> Response:
    return at_once(pass_through(request, client))


async def _send(client: Client[Response]) -> Response:
    with judged():
        return await client.send()


async def _stubbed(policy: Policy, key: str, request: Request, client: Client[Any]) -> Reply:
    stub = stubs.take(policy, key)
    if callable(stub):
        request.body = await client.read_body()
        stub = stub(request, **stubs.case_for(stub, key))
    if inspect.isawaitable(stub):
        stub = await stub if client.is_async else stubs.wait_for(stub)
    has_status = isinstance(stub, tuple) and len(stub) == 2 and isinstance(stub[0], int)
    status, value = stub if has_status else (200, stub)
    is_raw = isinstance(value, bytes)
    body = value if is_raw else to_json(jsonable(value, _MAX_STUB_BYTES)).encode()
    if request.method == "HEAD" or status in (204, 304):
        body = b""
    kind = "application/octet-stream" if is_raw else "application/json"
    return Reply(int(status), {"Content-Type": kind, "Content-Length": str(len(body))}, body)


def _is_cleared_mcp_call(policy: Policy, request: Request) -> bool:
    tool = harmless.mcp_tool_called(request)
    return tool in policy.allow.names or (tool in mcp_calls_under_way and origin.called_through("mcp."))


def refuse(request: Request) -> NoReturn:
    url = general_url(request.location)
    if harmless.is_websocket(request):
        block(f"WebSocket {url}", allow=url)
    if tool := harmless.mcp_tool_called(request):
        block(f"MCP tool {tool}", allow=tool, stub=f"POST {url}")
    block(f"{request.method} {url}", allow=url, stub=f"{request.method} {url}")
