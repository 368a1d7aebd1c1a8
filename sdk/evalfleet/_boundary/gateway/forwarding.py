"""A program's request on the boundary's path. It is sent with httpx, whose adapter does the rest."""

import functools
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx

from evalfleet._boundary.blocks import general_url
from evalfleet._boundary.gateway.providers import Keys
from evalfleet._boundary.gateway.tunnels import CONNECT_TIMEOUT_S
from evalfleet._boundary.path import refuse
from evalfleet._boundary.policy import Policy
from evalfleet._boundary.request import Address, Request
from evalfleet._boundary.rules import harmless, models
from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import scope
from evalfleet_core.base.errors import SideEffectBlocked
from evalfleet_core.base.values import describe_error, redact
from evalfleet_core.model.blocks import Block

Headers = list[tuple[bytes, bytes]]

_OF_ONE_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te", b"transfer-encoding"}
)
_REWRITTEN = _OF_ONE_HOP | {b"host", b"content-length", b"expect"}
_TIMEOUTS = httpx.Timeout(3600, connect=CONNECT_TIMEOUT_S).as_dict()
"""The trial has the deadline. This only ends a thread that a silent server has kept long after it."""


@dataclass
class Terms:
    """What one gateway does beyond the guard's own rules."""

    keys: Keys = field(default_factory=lambda: Keys([]))
    is_closed: bool = False
    """Whether it leads only to the providers, the stubs and what is allowed, even for a read."""
    token: str | None = None
    """What a Python child shows for a connection that its own guard has passed."""
    on_idle: Callable[[], None] = lambda: None
    """It hears that a request has ended, and that no other is under way."""
    on_stop: Callable[[BaseException], None] = lambda error: None
    """It hears of an error that is meant to end the agent, such as `BudgetExceeded`."""
    under_way: set[object] = field(default_factory=set)

    def is_tunnelled(self, address: Address) -> bool:
        """Say whether all that goes to this address may pass, and nothing in it is ours to change."""
        policy = guard.policy() or Policy()
        is_allowed = scope.get().allowed or policy.allow.covers_address(address)
        is_keyed = any(provider.location.address == address for provider in self.keys.providers)
        return is_allowed and not (is_keyed or policy.has_stub_at(address))


class Answer(NamedTuple):
    status: int
    headers: Headers
    chunks: Iterator[bytes]

    @classmethod
    def error(cls, status: int, message: str) -> "Answer":
        """Return an error in the form that providers' clients show to their users."""
        body = json.dumps({"error": {"type": "evalfleet", "message": redact(message)}}).encode()
        headers = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body))]
        return cls(status, headers, iter([body]))


@contextmanager
def forwarded(terms: Terms, method: str, url: str, headers: Headers, body: bytes) -> Iterator[Answer]:
    """Yield the answer to a request. A stream that breaks raises `ConnectionError` out of the block."""
    with ExitStack() as stack:
        stack.callback(patches.retain())
        terms.under_way.add(stack)
        stack.callback(_note_end, terms, stack)
        try:
            answer = _send(terms, method, url, headers, body, stack)
        except SideEffectBlocked as error:
            answer = Answer.error(403, str(error))
        except Exception as error:
            answer = Answer.error(502, terms.keys.take_out(describe_error(error).encode()).decode())
        except BaseException as error:
            terms.on_stop(error)
            answer = Answer.error(403, str(error))
        try:
            yield answer
        except BaseException as error:
            if not isinstance(error, Exception):
                terms.on_stop(error)
            raise ConnectionError from error


def _note_end(terms: Terms, request: object) -> None:
    terms.under_way.discard(request)
    try:
        if not terms.under_way:
            terms.on_idle()
    except BaseException as error:
        terms.on_stop(error)


def _send(terms: Terms, method: str, url: str, headers: Headers, body: bytes, stack: ExitStack) -> Answer:
    target = httpx.URL(url)
    asked = Request(method, str(target), lambda: headers, body)
    providers = terms.keys.at(asked.location)
    if providers and harmless.is_websocket(asked):
        return Answer.error(426, "A model is reached over HTTP here, so that its calls are counted.")
    if terms.is_closed and not providers:
        _check_named(asked)
    sent = httpx.Headers(
        [(name, terms.keys.put_in(value, asked.location)) for name, value in _without(_REWRITTEN, headers)]
    )
    if providers or models.has_model_path(asked):
        sent["Accept-Encoding"] = "gzip"  # The reply must be one that we can read.
    if providers:
        query = terms.keys.put_in(target.query, asked.location)
        target = target.copy_with(query=query or None, userinfo=providers[0].userinfo.encode())
    request = httpx.Request(method, target, headers=sent, content=body, extensions={"timeout": _TIMEOUTS})
    response = stack.enter_context(closing(_client().send(request, stream=True)))
    if providers and response.status_code >= 300:
        told = terms.keys.take_out(response.read())
        kept = _without(_OF_ONE_HOP | {b"content-length", b"content-encoding"}, response.headers.raw)
        return Answer(response.status_code, [(k, terms.keys.take_out(v)) for k, v in kept], iter([told]))
    return Answer(response.status_code, _without(_OF_ONE_HOP, response.headers.raw), response.iter_raw())


def _check_named(request: Request) -> None:
    policy = guard.policy() or Policy()
    if scope.get().allowed or policy.stub_for(request) or policy.allow.covers_request(request):
        return
    if not (harmless.is_read(request) or harmless.is_harmless(request)):
        refuse(request)
    # It would have changed nothing, so it is listed, and the program may do without.
    url, origin = general_url(request.location), request.location.origin
    destination = f"{request.method} {url}, from the sandbox"
    reason = f'{destination}, was blocked. Add allow=["{origin}/"].'
    found = Block(destination=destination, tool=None, line=None, stub=None, allow=f"{origin}/")
    guard.note_block(None, found, reason)
    raise SideEffectBlocked(reason)


def _without(names: frozenset[bytes], headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


_making = threading.Lock()


def _client() -> httpx.Client:
    with _making:
        return _client_of(os.getpid())


@functools.cache
def _client_of(_pid: int) -> httpx.Client:
    """Make the one client of a process, which lasts as long as the guard: the next eval may have another proxy."""
    client = httpx.Client(limits=httpx.Limits(max_connections=None))
    patches.on_removal(client.close)
    patches.on_removal(_client_of.cache_clear)
    return client
