"""Counting a model call that goes by gRPC, as the same call would be counted over HTTP."""

import asyncio
import copy
import inspect
import json
from collections.abc import Callable
from typing import Any

from evalfleet._boundary.metering import calls
from evalfleet._boundary.request import Address, Request
from evalfleet._boundary.rules import models
from evalfleet._runtime import guard

_MAY_BE_BILLED = ("OK", "CANCELLED", "DEADLINE_EXCEEDED")

_waiting: set[asyncio.Future[Any]] = set()
"""The tasks that wait for a status. An event loop holds them only weakly."""


class RpcError(Exception):
    """A call ended with a status that is an error."""


def counted(send: Callable[..., Any], rpc: Any, address: Address, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call with one of gRPC's multi-callables, and count it. This raises if it is over budget."""
    body = _as_json(args[0] if args else kwargs.get("request"))
    model = body.pop("model", None) or body.pop("endpoint", None) or "endpoints/unknown"
    verb = rpc._method.decode().rpartition("/")[2]
    host = Address(address.host if address.port else "localhost", address.port)
    url = f"https://{host}/{model}:{verb[0].lower()}{verb[1:]}"
    request = Request("POST", url, body=json.dumps(body).encode())
    if (call := calls.start(guard.likely_trial(), request, models.rpc_endpoint(verb))) is None:
        return send(rpc, *args, **kwargs)
    deserialize, is_stream = rpc._response_deserializer, verb.startswith("Stream")

    def hear(data: bytes) -> Any:
        message = deserialize(data) if deserialize else data
        call.replied(200, {})
        call.hear(f"data: {json.dumps(_as_json(message))}\n\n".encode())
        if not is_stream:
            call.end(None)
        return message

    def end(code: Any) -> None:
        # A lone reply may be read after its status has come, and ends the call itself.
        if is_stream or code.name != "OK":
            call.end(None if code.name in _MAY_BE_BILLED else RpcError())

    def on_done(under_way: Any) -> None:
        if not inspect.iscoroutine(code := under_way.code()):
            return end(code)
        _waiting.add(task := asyncio.ensure_future(code))
        task.add_done_callback(_waiting.discard)
        task.add_done_callback(lambda _: call.end(None) if task.cancelled() else end(task.result()))

    rpc = copy.copy(rpc)  # Trials share the original.
    rpc._response_deserializer = hear
    try:
        answer = send(rpc, *args, **kwargs)
    except BaseException as error:
        if callable(code_of := getattr(error, "code", None)):
            end(code_of())
        call.end(error)
        raise
    if hasattr(answer, "add_done_callback"):
        answer.add_done_callback(on_done)
    return answer


def _as_json(message: Any) -> dict[str, Any]:
    """Return a message as the provider's HTTP API writes it. Bytes give nothing, so their cost is unknown."""
    if hasattr(type(message), "pb"):  # Google's clients wrap their messages with proto-plus.
        message = type(message).pb(message)
    if not hasattr(message, "DESCRIPTOR"):
        return {}
    from google.protobuf.json_format import MessageToDict

    return dict(MessageToDict(message))
