"""The adapter for `http.client`, and so for urllib and httplib2."""

import functools
import io
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.client import HTTPS_PORT, HTTPConnection, HTTPResponse, IncompleteRead
from types import SimpleNamespace
from typing import Any, NoReturn

from evalfleet._boundary.connections import is_judged, judged
from evalfleet._boundary.incoming import Incoming, at_once
from evalfleet._boundary.path import pass_through_sync
from evalfleet._boundary.request import Address, Reply, Request, head_on_the_wire, headers_for
from evalfleet._runtime.patches import patches

_CHUNK_BYTES = 2**16
_OUTCOME = "_evalfleet_outcome"
"""The attribute of a connection that keeps the response, or the error, until `getresponse` is called."""


def install() -> None:
    patches.wrap(HTTPConnection, "request", _request)
    patches.wrap(HTTPConnection, "getresponse", _get_response)
    patches.wrap(HTTPConnection, "putrequest", _put_request)
    # Nothing is sent before a request line, and each of those is judged.
    for name in ("connect", "send"):
        patches.wrap(HTTPConnection, name, _as_judged)


def install_httplib2() -> None:
    """Put off the connection that httplib2 makes by itself, until a request has been judged and is sent."""
    for scheme in ("HTTP", "HTTPS"):
        kind = getattr(sys.modules["httplib2"], f"{scheme}ConnectionWithTimeout")
        patches.wrap(kind, "connect", lambda connect, own: connect(own) if is_judged() else None)


def whole_body(body: Any) -> bytes:
    """Read a body in any of the forms that `http.client` and urllib3 take."""
    body = body.read() if hasattr(body, "read") else body
    if isinstance(body, str):
        return body.encode()
    if isinstance(body, bytes | bytearray | memoryview | None):
        return bytes(body or b"")
    return b"".join(map(whole_body, body))


def is_repeatable(body: Any) -> bool:
    return isinstance(body, str | bytes | bytearray | memoryview | None)


def parsed(reply: Reply, method: str) -> HTTPResponse:
    return _parsed_from(io.BytesIO(reply.on_the_wire()), method)


def passed_on(incoming: Incoming, *stale: str) -> HTTPResponse:
    """Return a response that reads a model's reply, without the `stale` headers."""
    head = head_on_the_wire(incoming.status, incoming.framed_headers(*stale))
    wire = _Chunked(head, incoming) if incoming.whole is None else io.BytesIO(head + incoming.whole)
    return _parsed_from(wire, "POST")


def _parsed_from(wire: Any, method: str) -> HTTPResponse:
    source: Any = SimpleNamespace(makefile=lambda *_: io.BufferedReader(wire))
    response = HTTPResponse(source, method=method)
    response.begin()
    return response


class _Chunked(io.RawIOBase):
    """A reply that is still coming, as its bytes would be on a connection."""

    def __init__(self, head: bytes, incoming: Incoming) -> None:
        self._incoming, self._pending = incoming, bytearray(head)
        self._pieces = self._frame()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending += b"" if self._pending else next(self._pieces, b"")
        size = min(len(buffer), len(self._pending))
        buffer[:size] = self._pending[:size]
        del self._pending[:size]
        return size

    def close(self) -> None:
        super().close()
        at_once(self._incoming.close())

    def _frame(self) -> Iterator[bytes]:
        for chunk in self._incoming.chunks():
            yield b"%x\r\n%b\r\n" % (len(chunk), chunk)
        yield b"0\r\n\r\n"


def _as_judged(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with judged():
        return original(*args, **kwargs)


def _url(connection: Any, target: str) -> str:
    if target.startswith(("http://", "https://")):  # It is going to a proxy.
        return target
    is_secure = connection.default_port == HTTPS_PORT
    host, port = connection.host, connection.port
    if connection._tunnel_host:
        host, port = connection._tunnel_host, connection._tunnel_port
    return f"http{'s' * is_secure}://{Address(host.strip('[]'), port)}/{target.removeprefix('/')}"


def _request(
    send: Callable[..., None],
    connection: Any,
    method: str,
    url: str,
    body: Any = None,
    headers: Any = None,
    **options: Any,
) -> None:
    def send_with(body: Any, headers: Any) -> None:
        send(connection, method, url, body, headers, **options)

    headers = headers or {}
    if is_judged():
        return send_with(body, headers)
    request = Request(method.upper(), _url(connection, url), headers.items)
    client = _Client(connection, request, send_with, body, headers)
    vars(connection)[_OUTCOME] = pass_through_sync(request, client)


def _get_response(get: Callable[..., Any], connection: Any) -> Any:
    outcome = vars(connection).pop(_OUTCOME, None) or get(connection)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _put_request(
    put: Callable[..., None], connection: Any, method: str, url: str, *args: Any, **kwargs: Any
) -> None:
    """Judge a request that is written piece by piece, as XML-RPC's is, by its first line alone."""
    if not is_judged():
        request = Request(method.upper(), _url(connection, url))
        vars(connection)[_OUTCOME] = stubbed = pass_through_sync(request, _FirstLine(request))
        if stubbed:
            return _discard_request(
                connection, functools.partial(put, connection, method, url, *args, **kwargs)
            )
    put(connection, method, url, *args, **kwargs)


def _discard_request(connection: Any, begin: Callable[[], None]) -> None:
    """Have what the caller goes on to write lead nowhere, until it asks for the response."""

    def get_response() -> Any:
        del connection.getresponse
        connection.close()
        return vars(connection).pop(_OUTCOME)

    connection.close()
    connection.sock = SimpleNamespace(sendall=len, close=int, settimeout=str)
    connection.getresponse = get_response
    begin()


@dataclass
class _Client:
    connection: Any
    request: Request
    send_with: Callable[[Any, Any], None]
    body: Any
    headers: Any
    is_async = False
    was_sent = False

    async def read_body(self) -> bytes:
        whole = whole_body(self.body)
        self.body = self.body if is_repeatable(self.body) else whole
        return whole

    async def send(self) -> Any:
        self.send_with(self.body, self.headers)
        try:
            return HTTPConnection.getresponse(self.connection)
        except Exception as error:  # Callers tell a failure to send from a failure to receive.
            return error

    async def answer(self, reply: Reply) -> Any:
        return parsed(reply, self.request.method)

    async def open(self, body: bytes | None) -> Incoming:
        if body is not None:
            self.body, self.headers = body, headers_for(body, self.headers.items())
        if self.was_sent:  # The request may have asked for the connection to be closed.
            self.connection.close()
        self.was_sent = True
        try:
            self.send_with(self.body, self.headers)
            response = HTTPConnection.getresponse(self.connection)
        except BaseException:
            self.connection.close()  # The next request then opens it anew.
            raise

        is_done = False

        async def read() -> bytes:
            nonlocal is_done
            if not (chunk := response.read1(_CHUNK_BYTES)) and response.length:
                raise IncompleteRead(b"", response.length)
            is_done = not chunk
            return chunk

        async def close() -> None:
            response.close()
            if not is_done:
                self.connection.close()

        return Incoming(response, response.status, response.getheaders(), read, close)

    async def deliver(self, incoming: Incoming) -> Any:
        return passed_on(incoming)


@dataclass
class _FirstLine:
    """A request that its caller will send itself. Its response is None, unless a stub gives one."""

    request: Request
    is_async = False

    async def read_body(self) -> bytes:
        return b""

    async def send(self) -> Any:
        return None

    async def answer(self, reply: Reply) -> Any:
        return parsed(reply, self.request.method)

    async def open(self, _: object) -> NoReturn:
        raise AssertionError("A request whose body is unknown is never taken for a model's.")

    deliver = open
