"""Holding a program's TCP connections to some ports, with Linux's Landlock.

Landlock binds the thread that asks for it, and all that it starts. So a program is started from a thread of its own,
which needs no code between `fork` and `exec`.
"""

import contextvars
import functools
import os
import struct
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_FIRST_WITH_PORTS = 4
"""The version of the interface that came with Linux 6.7."""
_RULE_OF_A_PORT = 2
_CONNECT_TCP = 2
_SET_NO_NEW_PRIVILEGES = 38
_MANY_PORTS = 1000
"""Each port is a call of its own, so a ruleset with a range of them is made once."""


@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.PyDLL(None, use_errno=True)  # No call waits, so none need give up the GIL.


def _call(function: str, *args: int | bytes | None) -> int:
    import ctypes

    widened = (ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)
    if (result := getattr(_libc(), function)(*widened)) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return int(result)


@functools.cache
def is_available() -> bool:
    with suppress(OSError, ImportError):
        is_linux = sys.platform == "linux"
        return is_linux and _call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION) >= _FIRST_WITH_PORTS
    return False


def _ruleset(ports: Collection[int]) -> int:
    handled = struct.pack("QQ", 0, _CONNECT_TCP)
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for port in ports:
        _call("syscall", _ADD_RULE, ruleset, _RULE_OF_A_PORT, struct.pack("QQ", _CONNECT_TCP, port), 0)
    return ruleset


_kept_ruleset = functools.cache(_ruleset)


def _restrict_thread(ports: Collection[int]) -> None:
    is_kept = len(ports) > _MANY_PORTS
    ruleset = _kept_ruleset(frozenset(ports)) if is_kept else _ruleset(ports)
    try:
        _call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        _call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        if not is_kept:
            os.close(ruleset)


def held_to(ports: Collection[int] | None, start: Callable[[], T], pid_of: Callable[[T], int | None]) -> T:
    """Call what starts a program, so that it can connect only to these ports. None leaves it free."""
    if ports is None or not is_available():
        return start()
    started: Future[T] = Future()
    context = contextvars.copy_context()

    def launch() -> None:
        try:
            _restrict_thread(ports)
            pid = pid_of(value := context.run(start))
        except BaseException as error:
            return started.set_exception(error)
        started.set_result(value)
        del value
        # A program that has asked to die with its parent would die with this thread.
        with suppress(ChildProcessError):
            if pid:
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

    contextvars.Context().run(threading.Thread(target=launch, name="evalfleet-launch", daemon=True).start)
    return started.result()
