"""The adapter for pyzmq. An asyncio socket sends through a plain one, so one class covers both."""

import sys
from collections.abc import Callable
from typing import Any

from evalfleet._boundary import origin
from evalfleet._boundary.connections import check_connection, is_served_here
from evalfleet._boundary.request import Address, canonical_host
from evalfleet._runtime.patches import patches

_OWN_HOSTS = ("localhost", "0.0.0.0", "::")


def install() -> None:
    kind = sys.modules["zmq"].Socket
    patches.wrap(kind, "connect", _connect)
    patches.wrap(kind, "send", _send)


def _connect(connect: Callable[..., Any], sock: Any, /, addr: Any) -> Any:
    if address := _address(str(addr)):
        check_connection(address, "ZeroMQ to")
    return connect(sock, addr)


def _send(send: Callable[..., Any], sock: Any, /, *args: Any, **kwargs: Any) -> Any:
    address = _address(sock.last_endpoint.decode())
    if address and not _is_bound(address):
        check_connection(address, "ZeroMQ to")
    return send(sock, *args, **kwargs)


def _is_bound(address: Address) -> bool:
    if address.port is None:
        return is_served_here(address.host)
    return canonical_host(address.host) in _OWN_HOSTS and is_served_here(address)


def _address(endpoint: str) -> Address | None:
    """Return where an endpoint leads, or None if that is within the process or to the notebook that runs it."""
    transport, _, place = endpoint.partition("://")
    caller = origin.nearest_caller("zmq", "jupyter_client")
    if transport == "inproc" or not place or (caller and origin.module_of(caller).startswith("ipykernel.")):
        return None
    host, _, port = place.rpartition(";")[2].rpartition(":")  # A source address may come first.
    return Address(host.strip("[]"), int(port)) if port.isdecimal() else Address(place, None)
