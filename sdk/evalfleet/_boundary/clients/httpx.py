"""The adapter for httpx and httpx2, which the model providers' SDKs use."""

import functools
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from evalfleet._boundary.path import Listener, pass_through, pass_through_sync
from evalfleet._boundary.request import Reply, Request
from evalfleet._runtime.patches import patches


def _install(name: str) -> None:
    library = sys.modules[name]

    class Watched(library.SyncByteStream, library.AsyncByteStream):  # type: ignore[name-defined,misc]
        """A stream, or a response's decoded body, each chunk of which a listener hears first."""

        def __init__(self, source: Any, listener: Listener) -> None:
            self._source, self._listener = source, listener
            self._decodes = isinstance(source, library.Response)

        def __iter__(self) -> Iterator[bytes]:
            for chunk in self._source.iter_bytes() if self._decodes else self._source:
                self._listener(chunk)
                yield chunk

        async def __aiter__(self) -> AsyncIterator[bytes]:
            async for chunk in self._source.aiter_bytes() if self._decodes else self._source:
                self._listener(chunk)
                yield chunk

        def close(self) -> None:
            self._source.close()

        async def aclose(self) -> None:
            await self._source.aclose()

    def handle(send: Callable[..., Any], transport: Any, request: Any) -> Any:
        client = _Client(library, Watched, functools.partial(send, transport), request, is_async=False)
        return pass_through_sync(_plain(request), client)

    def handle_async(send: Callable[..., Any], transport: Any, request: Any) -> Any:
        client = _Client(library, Watched, functools.partial(send, transport), request, is_async=True)
        return pass_through(_plain(request), client)

    patches.wrap(library.HTTPTransport, "handle_request", handle)
    patches.wrap(library.AsyncHTTPTransport, "handle_async_request", handle_async)


install_httpx = functools.partial(_install, "httpx")
install_httpx2 = functools.partial(_install, "httpx2")


def _plain(request: Any) -> Request:
    return Request(request.method, str(request.url), request.headers.items)


@dataclass
class _Client:
    library: Any
    watched: Callable[[Any, Listener], Any]
    handle: Callable[[Any], Any]
    request: Any
    is_async: bool

    async def read_body(self) -> bytes:
        return bytes(await self.request.aread() if self.is_async else self.request.read())

    async def send(self) -> Any:
        return await self.handle(self.request) if self.is_async else self.handle(self.request)

    async def answer(self, reply: Reply) -> Any:
        stream = self.library.ByteStream(reply.body)
        return self.library.Response(reply.status, headers=reply.headers, stream=stream)

    def watch(self, response: Any, listener: Listener) -> Any:
        if "content-encoding" not in response.headers:
            response.stream = self.watched(response.stream, listener)
            return response
        stale = (b"content-encoding", b"content-length")  # The caller gets the body decoded.
        headers = [(name, value) for name, value in response.headers.raw if name.lower() not in stale]
        stream = self.watched(response, listener)
        return self.library.Response(
            response.status_code, headers=headers, stream=stream, extensions=response.extensions
        )
