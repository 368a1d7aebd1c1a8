"""The adapter for httpx and httpx2, which the model providers' SDKs use."""

import asyncio
import copy
import functools
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from evalfleet._boundary.incoming import DECODED, Incoming, at_once
from evalfleet._boundary.path import pass_through, pass_through_sync
from evalfleet._boundary.request import Reply, Request, headers_for
from evalfleet._runtime.patches import patches

_loops: WeakKeyDictionary[Any, tuple[asyncio.AbstractEventLoop, dict[asyncio.AbstractEventLoop, Any]]]
_loops = WeakKeyDictionary()
"""For each async transport, the event loop that used it first, and its twins for the others."""


def _install(name: str) -> None:
    library = sys.modules[name]

    class Stream(library.SyncByteStream, library.AsyncByteStream):  # type: ignore[name-defined,misc]
        """The body of a reply that is still coming."""

        def __init__(self, incoming: Incoming) -> None:
            self._incoming = incoming

        def __iter__(self) -> Iterator[bytes]:
            return self._incoming.chunks()

        async def __aiter__(self) -> AsyncIterator[bytes]:
            while chunk := await self._incoming.read():
                yield chunk

        def close(self) -> None:
            at_once(self._incoming.close())

        async def aclose(self) -> None:
            await self._incoming.close()

    def handle(send: Callable[..., Any], transport: Any, request: Any) -> Any:
        client = _Client(library, Stream, functools.partial(send, transport), request, is_async=False)
        return pass_through_sync(_plain(request), client)

    def handle_async(send: Callable[..., Any], transport: Any, request: Any) -> Any:
        transport = _for_this_loop(transport)
        client = _Client(library, Stream, functools.partial(send, transport), request, is_async=True)
        return pass_through(_plain(request), client)

    patches.wrap(library.HTTPTransport, "handle_request", handle)
    patches.wrap(library.AsyncHTTPTransport, "handle_async_request", handle_async)


install_httpx = functools.partial(_install, "httpx")
install_httpx2 = functools.partial(_install, "httpx2")


def _for_this_loop(transport: Any) -> Any:
    """Return the transport, or a twin with connections of its own, since a connection works on one loop only.

    A framework's `run_sync` has a loop for each thread and one client for them all, and trials run on many threads.
    """
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:  # It is Trio's.
        return transport
    first, twins = _loops.setdefault(transport, (loop, {}))
    if first is loop:
        return transport
    if loop not in twins:
        for ended in [other for other in list(twins) if other.is_closed()]:
            twins.pop(ended, None)
        twins[loop] = twin = copy.copy(transport)
        twin._pool = copy.copy(transport._pool)
        twin._pool._connections, twin._pool._requests = [], []
    return twins[loop]


def _plain(request: Any) -> Request:
    return Request(request.method, str(request.url), lambda: request.headers.raw)


@dataclass
class _Client:
    library: Any
    stream: Callable[[Incoming], Any]
    handle: Callable[[Any], Any]
    request: Any
    is_async: bool

    async def read_body(self) -> bytes:
        return bytes(await self.request.aread() if self.is_async else self.request.read())

    async def send(self) -> Any:
        return await self.handle(self.request) if self.is_async else self.handle(self.request)

    async def answer(self, reply: Reply) -> Any:
        is_cut = int(reply.headers.get("Content-Length", 0)) > len(reply.body)
        stream = self.stream(self._cut_short(reply)) if is_cut else self.library.ByteStream(reply.body)
        return self.library.Response(reply.status, headers=reply.headers, stream=stream)

    def _cut_short(self, reply: Reply) -> Incoming:
        """Give the body, and then fail as the library does on the wire."""

        chunks = [reply.body] if reply.body else []

        async def read() -> bytes:
            if not chunks:
                raise self.library.RemoteProtocolError(
                    "peer closed connection without sending complete message body"
                )
            return chunks.pop()

        async def close() -> None:
            chunks.clear()

        return Incoming(None, reply.status, (), read, close)

    async def open(self, body: bytes | None) -> Incoming:
        if body is not None:
            given = self.request
            headers = headers_for(body, given.headers.raw)
            self.request = self.library.Request(
                given.method, given.url, headers=headers, content=body, extensions=given.extensions
            )
        response = await self.send()
        is_encoded = DECODED in response.headers
        source = response if is_encoded else response.stream
        if self.is_async:
            chunks = source.aiter_bytes() if is_encoded else aiter(source)
        else:
            chunks = source.iter_bytes() if is_encoded else iter(source)

        async def read() -> bytes:
            while (chunk := await anext(chunks, None) if self.is_async else next(chunks, None)) == b"":
                pass
            return bytes(chunk or b"")

        async def close() -> None:
            await source.aclose() if self.is_async else source.close()

        headers_given = ((k.decode("latin-1"), v.decode("latin-1")) for k, v in response.headers.raw)
        return Incoming(response, response.status_code, headers_given, read, close)

    async def deliver(self, incoming: Incoming) -> Any:
        whole, given = incoming.whole, incoming.headers
        if whole is not None and DECODED not in given and given.get("content-length") == str(len(whole)):
            incoming.response.stream = self.library.ByteStream(whole)  # Its headers are still true.
            return incoming.response
        headers = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in incoming.framed_headers(DECODED)]
        stream = self.stream(incoming) if incoming.whole is None else self.library.ByteStream(incoming.whole)
        return self.library.Response(
            incoming.status, headers=headers, stream=stream, extensions=incoming.response.extensions
        )
