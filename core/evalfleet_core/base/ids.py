"""Identifiers."""

import os
import random
import socket
import time

_CROCKFORD = "0123456789abcdefghjkmnpqrstvwxyz"

# Its own generator, which an agent's `random.seed` cannot reach. A system call for each id would yield the GIL.
_random = random.Random()
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_random.seed)
random_bits = _random.getrandbits


def new_id(kind: str) -> str:
    """Make an id that is random from its first character, so that a short prefix is enough to name it."""
    return kind + "_" + "".join(_CROCKFORD[byte % 32] for byte in os.urandom(26))


def new_trace_id() -> str:
    """Make an id that starts with the time, so that the store's index grows at its end and stays in cache."""
    return f"{time.time_ns() // 1_000_000:012x}{random_bits(80):020x}"


def new_span_id() -> str:
    return f"{random_bits(64):016x}"


def new_worker_id() -> str:
    return f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"


def has_exited(worker_id: str) -> bool:
    """Say whether the worker ran on this machine, in a process that is gone."""
    host, _, rest = worker_id.partition(":")
    if host != socket.gethostname():
        return False
    try:
        os.kill(int(rest.partition(":")[0]), 0)
    except (OSError, ValueError) as error:
        return isinstance(error, ProcessLookupError)
    return False
