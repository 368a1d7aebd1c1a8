"""The net beneath the adapters: a connection is blocked unless one of them has judged what goes over it.

Sends are judged as well as connects. A connection may date from before the eval, or from a tool that was allowed.
"""

import os
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from evalfleet._boundary import origin
from evalfleet._boundary.blocks import block
from evalfleet._boundary.request import Address, canonical_host
from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import scope

DATAGRAM = "A datagram to"

_DNS_PORT = 53
_MAX_NAMES = 10_000
_DEBUGGERS = ("pydevd", "_pydev", "debugpy")
_SOCKET_LAYERS = ("socket", "ssl")

_judged: ContextVar[bool] = ContextVar("evalfleet.judged", default=False)
_peers: "weakref.WeakKeyDictionary[socket.socket, Address | None]" = weakref.WeakKeyDictionary()
"""Where each socket leads, or None if whatever it sends may pass."""
_names: dict[str, dict[str, None]] = {}
"""The host names that have resolved to each IP address, with the latest last."""
_served: set[object] = set()
"""The ports and paths on which this process has been seen to listen."""


@contextmanager
def judged() -> Iterator[None]:
    """Let connections be made and used within the block, for a request that has been judged."""
    token = _judged.set(True)
    try:
        yield
    finally:
        _judged.reset(token)


def is_judged() -> bool:
    return _judged.get()


def check_connection(address: Address, kind: str = "A connection to") -> None:
    """Raise `SideEffectBlocked` unless the caller may use a connection that is not HTTP."""
    policy = guard.policy()
    if policy is None or policy.reading or _judged.get() or scope.get().allowed:
        return
    known_as = [address, *(Address(name, address.port) for name in list(_names.get(address.host, ())))]
    if not (any(map(policy.allow.covers_address, known_as)) or guard.is_own_traffic()):
        shown = address if canonical_host(address.host) == "localhost" else known_as[-1]
        block(f"{kind} {shown}", allow=str(shown), is_stream=kind != DATAGRAM)


def address_of(given: Any) -> Address:
    """Read a socket's address."""
    if isinstance(given, tuple):
        return Address(
            os.fsdecode(given[0] or "localhost"), int(given[1]) if str(given[1]).isdigit() else None
        )
    return Address(os.fsdecode(given).replace("\0", "@"), None)


def install() -> None:
    for name in ("connect", "connect_ex"):
        patches.wrap(socket.socket, name, _connect)
    for name in ("send", "sendall", "sendfile"):
        patches.wrap(socket.socket, name, _send)
    patches.wrap(socket.socket, "listen", _listen)
    patches.wrap(socket.socket, "sendto", _send_to)
    patches.wrap(socket.socket, "sendmsg", _send_message)
    patches.wrap(socket, "getaddrinfo", _resolve)
    patches.wrap(socket, "create_connection", _create_connection)
    patches.after_import("ssl", _install_tls)


def _install_tls() -> None:
    import ssl

    for name in ("send", "write"):
        patches.wrap(ssl.SSLSocket, name, _send)


def _resolve(getaddrinfo: Callable[..., Any], /, host: Any, *args: Any, **kwargs: Any) -> Any:
    return note_names(host, getaddrinfo(host, *args, **kwargs))


def note_names(host: Any, found: Any) -> Any:
    """Remember what `getaddrinfo` found for a host, and return it."""
    if len(_names) > _MAX_NAMES:
        _names.clear()
    for *_, address in found if host else ():
        if (name := os.fsdecode(host)) != address[0]:
            _names.setdefault(address[0], {}).pop(name, None)
            _names.setdefault(address[0], {})[name] = None
    return found


def _create_connection(create: Callable[..., Any], /, address: Any, *args: Any, **kwargs: Any) -> Any:
    """Judge a host by its name too, since one that only production can resolve never gets as far as a connect."""
    try:
        return create(address, *args, **kwargs)
    except socket.gaierror:
        check_connection(address_of(address))
        raise


def _connect(connect: Callable[..., Any], sock: socket.socket, given: Any, /) -> Any:
    address = None if _judged.get() or _is_plumbing(sock, given) else address_of(given)
    # Connecting a datagram socket sends nothing, and is how a program finds its own address.
    if address and sock.type != socket.SOCK_DGRAM:
        try:
            check_connection(address)
        except Exception:
            sock.close()
            raise
    _peers[sock] = address
    return connect(sock, given)


def _listen(listen: Callable[..., Any], sock: socket.socket, /, *args: Any) -> None:
    listen(sock, *args)
    _served.add(_end(sock.getsockname()))


def _send(send: Callable[..., Any], sock: socket.socket, /, *args: Any, **kwargs: Any) -> Any:
    try:
        address = _peers[sock]
    except KeyError:
        address = _peers[sock] = None if _judged.get() else _peer_of(sock)
    if address:
        check_connection(address)
    return send(sock, *args, **kwargs)


def _send_to(send: Callable[..., Any], sock: socket.socket, /, *args: Any) -> Any:
    if len(args) > 1 and not _is_plumbing(sock, args[-1]):
        check_connection(address_of(args[-1]), DATAGRAM)
    return send(sock, *args)


def _send_message(send: Callable[..., Any], sock: socket.socket, /, *args: Any) -> Any:
    return (_send_to if len(args) > 3 and args[3] else _send)(send, sock, *args)


def _peer_of(sock: socket.socket) -> Address | None:
    """Find where a socket leads that we did not see connect, unless this process is its server."""
    try:
        peer, own = sock.getpeername(), sock.getsockname()
    except OSError:
        return None
    if not peer or _is_plumbing(sock, peer) or is_served_here(own):
        return None
    address, policy = address_of(peer), guard.policy()
    # Its name was looked up before we listened, so find out whether it is one that is allowed.
    for allowed in policy.allow.addresses if policy and address.port and address.host not in _names else ():
        if allowed.port == address.port or (allowed.port is None and "." in allowed.host):
            with suppress(OSError, UnicodeError):
                socket.getaddrinfo(allowed.host, address.port)
    return address


def _end(address: Any) -> object:
    return address[1] if isinstance(address, tuple) else address


def is_served_here(own: Any) -> bool:
    """Say whether a socket's own address is one on which this process listens."""
    if _end(own) in _served:
        return True
    for name in os.listdir("/dev/fd"):  # noqa: PTH208
        with suppress(OSError):
            blocking = os.get_blocking(int(name))
            candidate = socket.socket(fileno=int(name))
            try:
                if candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    _served.add(_end(candidate.getsockname()))
            finally:
                # Where there is a default timeout, making the object has changed the descriptor.
                os.set_blocking(candidate.detach(), blocking)
    return _end(own) in _served


def _is_plumbing(sock: socket.socket, address: Any) -> bool:
    """Say whether the socket is the process's own: to the kernel, a name server, a child or a debugger."""
    if sock.family not in (socket.AF_INET, socket.AF_INET6, socket.AF_UNIX):
        return True
    if sock.type == socket.SOCK_DGRAM and _end(address) == _DNS_PORT:
        return True
    caller = origin.nearest_caller(*_SOCKET_LAYERS)
    module = origin.module_of(caller) if caller else ""
    is_local = sock.family == socket.AF_UNIX or canonical_host(address_of(address).host) in (
        "localhost",
        "0.0.0.0",
    )
    return module.startswith(_DEBUGGERS) or (is_local and module.startswith("multiprocessing."))
