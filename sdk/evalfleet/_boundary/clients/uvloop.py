"""The adapter for uvloop, which connects and starts programs without Python's own modules."""

import sys
from collections.abc import Callable
from typing import Any

from evalfleet._boundary.children.launching import guarded_command, guarded_environment
from evalfleet._boundary.connections import DATAGRAM, address_of, check_connection, note_names
from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches


def install() -> None:
    loop = sys.modules["uvloop"].Loop
    patches.wrap(loop, "getaddrinfo", _resolve)
    patches.wrap(loop, "create_connection", _connect)
    patches.wrap(loop, "create_unix_connection", _connect_unix)
    patches.wrap(loop, "create_datagram_endpoint", _open_datagrams)
    patches.wrap(loop, "subprocess_exec", _execute)
    patches.wrap(loop, "subprocess_shell", _run_shell)


async def _resolve(resolve: Callable[..., Any], loop: Any, host: Any, *args: Any, **kwargs: Any) -> Any:
    return note_names(host, await resolve(loop, host, *args, **kwargs))


async def _connect(
    connect: Callable[..., Any],
    loop: Any,
    protocol_factory: Any,
    host: Any = None,
    port: Any = None,
    **options: Any,
) -> Any:
    if host is not None:  # Otherwise it is given a socket, which Python has connected.
        check_connection(address_of((host, port)))
    return await connect(loop, protocol_factory, host, port, **options)


async def _connect_unix(
    connect: Callable[..., Any], loop: Any, protocol_factory: Any, path: Any = None, **options: Any
) -> Any:
    if path is not None:
        check_connection(address_of(path))
    return await connect(loop, protocol_factory, path, **options)


async def _open_datagrams(
    create: Callable[..., Any],
    loop: Any,
    protocol_factory: Any,
    local_addr: Any = None,
    remote_addr: Any = None,
    **options: Any,
) -> Any:
    if remote_addr is not None:
        check_connection(address_of(remote_addr), DATAGRAM)
    return await create(loop, protocol_factory, local_addr, remote_addr, **options)


async def _execute(
    start: Callable[..., Any], loop: Any, protocol_factory: Any, *argv: Any, **options: Any
) -> Any:
    return await _run_shell(
        start, loop, protocol_factory, *(guarded_command(argv) if guard.is_on() else argv), **options
    )


async def _run_shell(start: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if guard.is_on():
        options["env"], _ = guarded_environment(options.get("env"))
    return await start(*args, **options)
