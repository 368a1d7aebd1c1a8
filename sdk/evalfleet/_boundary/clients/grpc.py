"""The adapter for gRPC. A channel connects only when it is used, so calls are judged, and not channels."""

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

from evalfleet._boundary.connections import check_connection
from evalfleet._boundary.metering import rpcs
from evalfleet._boundary.request import Address
from evalfleet._boundary.rules.harmless import is_otlp_rpc
from evalfleet._boundary.rules.models import is_model_rpc
from evalfleet._runtime.patches import patches

_KINDS = ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")
_TARGET = re.compile(r"(?:dns:(?://[^/]*/)?|ipv[46]:)?\[?(.*?)\]?(?::(\d+))?")
_DEFAULT_PORT = 443


def install() -> None:
    blocking, asynchronous = (
        importlib.import_module(f"grpc.{name}") for name in ("_channel", "aio._channel")
    )
    kinds = [getattr(blocking, f"_{kind}MultiCallable") for kind in (*_KINDS, "SingleThreadedUnaryStream")]
    for kind in (*kinds, *(getattr(asynchronous, f"{kind}MultiCallable") for kind in _KINDS)):
        for name in vars(kind).keys() & {"__call__", "with_call", "future"}:
            patches.wrap(kind, name, _call)
    patches.wrap(sys.modules["grpc"], "channel_ready_future", _wait_until_ready)
    patches.wrap(asynchronous.Channel, "channel_ready", _wait_until_ready)


def _call(original: Callable[..., Any], rpc: Any, /, *args: Any, **kwargs: Any) -> Any:
    method = rpc._method.decode()
    if is_model_rpc(method):
        return rpcs.counted(original, rpc, _address(rpc), *args, **kwargs)
    if not is_otlp_rpc(method):
        check_connection(_address(rpc), "gRPC to")
    return original(rpc, *args, **kwargs)


def _wait_until_ready(original: Callable[..., Any], channel: Any) -> Any:
    check_connection(_address(channel), "gRPC to")
    return original(channel)


def _address(holder: Any) -> Address:
    while not hasattr(holder, "target"):  # Interceptors wrap a channel, which wraps a native one.
        holder = holder._channel
    target = (holder.target() if callable(holder.target) else holder.target).decode()
    if target.startswith("unix:"):
        return Address("/" + target.removeprefix("unix:").lstrip("/"), None)
    found = _TARGET.fullmatch(target)
    assert found, "the pattern matches any line"
    return Address(found[1], int(found[2] or _DEFAULT_PORT))
