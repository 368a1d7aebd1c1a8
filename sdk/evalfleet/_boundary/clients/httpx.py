"""The adapter for httpx and httpx2, which the model providers' SDKs use."""

import functools
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from evalfleet._boundary.path import Listener, pass_through, pass_through_sync
from evalfleet._boundary.request import Reply, Request, plain_headers
from evalfleet._runtime.patches import patches


def _install(name: str) -> None:
    library = sys.modules[name]

    class Watched(library.SyncByteStream, library.AsyncByteStream):  # type: ignore[name-defined,misc]
        """A response's decoded body, each chunk of which a listener hears first."""

        def __init__(self, response: Any, listener: Listener) -> None:
            self._response, self._listener = response, listener

        def __iter__(self) -> Iterator[bytes]:
            for chunk in self._response.iter_bytes():
                self._listener(chunk)
                yield chunk

        async def __aiter__(self) -> AsyncIterator[bytes]:
            async for chunk in self._response.aiter_bytes():
                self._listener(chunk)
                yield chunk

        def close(self) -> None:
            self._response.close()

        async def aclose(self) -> None:
            await self._response.aclose()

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
    return Request(request.method, str(request.url), plain_headers(request.headers.raw))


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
        headers = response.headers
        if "content-encoding" in headers:  # The caller gets the body decoded, so these would be untrue.
            stale = (b"content-encoding", b"content-length")
            headers = [(name, value) for name, value in headers.raw if name.lower() not in stale]
        stream = self.watched(response, listener)
        return self.library.Response(
            response.status_code, headers=headers, stream=stream, extensions=response.extensions
        )
