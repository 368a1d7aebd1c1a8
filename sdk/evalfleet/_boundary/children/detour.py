"""A Python child that was started as any other program is, such as by a shell script, and that has its own guard.

It takes back the variables that lead to the gateway, or its requests would be judged and counted twice. Where Landlock
refuses a connection that its guard has passed, the gateway makes that for it.
"""

import _socket
import errno
import json
import os
import socket
from collections.abc import Callable
from typing import Any, TypedDict

from evalfleet._boundary.request import Address
from evalfleet._runtime.patches import patches

VARIABLE = "EVALFLEET_GATEWAY"
TOKEN_HEADER = "evalfleet-token"


class Way(TypedDict):
    """How to reach a gateway. It is JSON, so that it fits in an environment variable."""

    port: int
    token: str
    bundle: str
    """The file of the certificate authorities to trust."""


inherited: Way | None = None
"""The gateway of the process that started this one, which serves this one's programs too."""


def describe(way: Way, changed: dict[str, tuple[str | None, str]]) -> str:
    """Return the variable's value. `changed` has each other variable's value before and after."""
    return json.dumps([way, changed])


def take_up() -> None:
    """Call this before the boundary is installed, so that it is beneath the guard."""
    global inherited
    if not (text := os.environ.get(VARIABLE)):
        return
    inherited, changed = json.loads(text)
    for name, (before, after) in changed.items():
        if os.environ.get(name) == after:
            del os.environ[name]
            os.environ.update({} if before is None else {name: before})
    patches.wrap(socket.socket, "connect", _connect)
    patches.wrap(socket.socket, "connect_ex", _connect_ex)


def _connect(connect: Callable[..., None], sock: socket.socket, given: Any, /) -> None:
    try:
        connect(sock, given)
    except PermissionError:
        if not _is_tcp(sock):
            raise
        if code := _through_gateway(sock, given):
            raise OSError(code, os.strerror(code)) from None


def _connect_ex(connect: Callable[..., int], sock: socket.socket, given: Any, /) -> int:
    code = connect(sock, given)
    return _through_gateway(sock, given) if code == errno.EACCES and _is_tcp(sock) else code


def _is_tcp(sock: socket.socket) -> bool:
    return sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type == socket.SOCK_STREAM


def _through_gateway(sock: socket.socket, given: Any) -> int:
    """Connect the socket, and return 0 or an error's number."""
    assert inherited
    address, timeout_s = Address(os.fsdecode(given[0] or "localhost"), given[1]), sock.gettimeout()
    host = "127.0.0.1" if sock.family == socket.AF_INET else "::ffff:127.0.0.1"
    head = f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n{TOKEN_HEADER}: {inherited['token']}\r\n\r\n"
    sock.settimeout(timeout_s or None)
    try:
        if code := _socket.socket.connect_ex(sock, (host, inherited["port"])):
            return code
        _socket.socket.sendall(sock, head.encode())
        reply = b""
        # Byte by byte, since what follows is the caller's.
        while not reply.endswith(b"\r\n\r\n") and (byte := _socket.socket.recv(sock, 1)):
            reply += byte
    finally:
        sock.settimeout(timeout_s)
    return 0 if reply.startswith(b"HTTP/1.1 200") else errno.ECONNREFUSED
