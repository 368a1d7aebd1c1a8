"""Holding a program that is not guarded from within, such as `curl`: by proxy variables, and by Landlock."""

import contextvars
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from evalfleet._boundary import origin
from evalfleet._boundary.children import detour, journal
from evalfleet._boundary.gateway import providers
from evalfleet._boundary.policy import Policy
from evalfleet._boundary.request import Address
from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import scope
from evalfleet._runtime.trial import Trial, current_trial
from evalfleet_core.base.errors import InputError

if TYPE_CHECKING:
    from evalfleet._boundary.gateway.server import Gateway

_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "npm_config_proxy", "npm_config_https_proxy")
_AUTHORITIES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"),
    *("AWS_CA_BUNDLE", "PIP_CERT", "CARGO_HTTP_CAINFO", "DENO_CERT"),
)
_FREE_PORTS = range(32768, 61000)
"""Those that Linux gives a server which asks for any. Landlock knows no hosts, so they stand for all of loopback."""
_NOT_THE_EVALS = frozenset(
    {"platform", "ctypes.util", "uuid", "evalfleet_workers.project.gitignore"}
    | {"evalfleet_workers.runners.child", "evalfleet_orchestrator.start.git"}
)
"""The modules whose programs need no gateway: our own, and those that run `uname` and the like for model clients."""


class Hold(NamedTuple):
    """What a program is to be started with."""

    variables: dict[str, str]
    ports: list[int] | None
    """The only ones that it may connect to, or None for any."""
    pids: list[int]
    """Where its pid goes, which keeps its gateway open."""


@dataclass
class _Served:
    """The gateway of one step's programs."""

    gateway: "Gateway"
    way: detour.Way
    trial: Trial | None
    pids: list[int] = field(default_factory=list)


_served: dict[object, _Served] = {}
_lock = threading.RLock()


def hold(env: Mapping[str, str]) -> Hold:
    """Return the hold on a program that the caller is about to start with this environment."""
    policy = guard.policy() or Policy()
    is_free = scope.get().allowed or policy.allow.everything
    if (
        (is_free and not policy.stubbed_addresses())
        or not _NOT_THE_EVALS.isdisjoint(map(origin.module_of, origin.frames()))
        or origin.called_through("mcp.client.stdio")
    ):
        return Hold({}, None, [])
    try:
        way, pids = (detour.inherited, []) if detour.inherited else _own_gateway(policy)
    except ImportError:  # This is some other Python, which was handed the guard and no gateway.
        return Hold({}, open_ports(), [])
    url = f"http://127.0.0.1:{way['port']}"
    variables = proxy_variables(url, way["bundle"])
    with suppress(InputError):  # The program may have no use for a model.
        for provider in providers.upstreams(env):
            variables |= {} if provider.userinfo else dict.fromkeys(provider.variables, provider.through(url))
    changed = {name: (env.get(name), value) for name, value in variables.items()}
    return Hold(variables | {detour.VARIABLE: detour.describe(way, changed)}, open_ports(way["port"]), pids)


def open_ports(*gateway_port: int) -> list[int] | None:
    """Return the ports that the caller's programs may connect to, or None for any."""
    policy = guard.policy() or Policy()
    if scope.get().allowed or policy.allow.everything or policy.reading:
        return None
    ports = [*gateway_port, *(port for _, port in policy.allow.addresses if port and port < 2**16)]
    return [*ports, *_FREE_PORTS] if policy.allow.covers_address(Address("localhost", None)) else ports


def proxy_variables(url: str, bundle: str, but_for: str = "") -> dict[str, str]:
    """Return the variables that send a program's HTTP to a gateway, and have it trust that."""
    proxies = dict.fromkeys(_PROXIES, url) | {"no_proxy": but_for}
    in_capitals = {name.upper(): value for name, value in proxies.items() if "npm" not in name}
    return proxies | in_capitals | dict.fromkeys(_AUTHORITIES, bundle) | {"NODE_USE_ENV_PROXY": "1"}


def authorities() -> bytes:
    """Return the gateway's certificate authority, and those that this process's own variables name."""
    from evalfleet._boundary.gateway import authority

    return authority.bundle(filter(None, map(os.environ.get, _AUTHORITIES)))


def authorities_file() -> str:
    """Return a file of them beside the journal, where it is removed whatever becomes of this process."""
    if journal.path is None:
        raise InputError("A program can be run with sandbox=False only within an eval.")
    file = Path(journal.path).with_name(f"authorities-{os.getpid()}.pem")
    with _lock:
        if not file.exists():
            file.parent.mkdir(0o700, exist_ok=True)
            file.write_bytes(authorities())
    return str(file)


def _own_gateway(policy: Policy) -> tuple[detour.Way, list[int]]:
    from evalfleet._boundary.gateway.forwarding import Terms
    from evalfleet._boundary.gateway.server import Gateway, on_loopback

    trial, here = current_trial(), scope.get()
    key = trial, here.step, here.allowed, policy
    _close_with_the_guard()
    with _lock:
        if key not in _served:
            _close([each for each, served in _served.items() if _is_unused(served)])
            bundle, listener, token = authorities_file(), on_loopback(), os.urandom(16).hex()
            way = detour.Way(port=listener.getsockname()[1], token=token, bundle=bundle)
            _served[key] = _Served(Gateway({listener: None}, Terms(token=token)), way, trial)
        served = _served[key]
        served.gateway.context = contextvars.copy_context()  # A block then names the tool that is running.
        served.pids[:] = filter(_is_running, served.pids)
        return served.way, served.pids


def _is_unused(served: _Served) -> bool:
    return served.trial is not None and served.trial.ended and not any(map(_is_running, served.pids))


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _close(keys: list[object]) -> None:
    for key in keys:
        if served := _served.pop(key, None):
            served.gateway.close()


@patches.once
def _close_with_the_guard() -> None:
    patches.on_removal(lambda: _close(list(_served)))


def _forget_in_a_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _served.clear()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_forget_in_a_fork)
