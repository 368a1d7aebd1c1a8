"""The adapter for aiohttp, as the last of each request's middlewares."""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from evalfleet._boundary.path import Listener, pass_through
from evalfleet._boundary.request import Reply, Request
from evalfleet._runtime.patches import patches


def install() -> None:
    session = sys.modules["aiohttp"].ClientSession
    if "middlewares" not in inspect.signature(session).parameters:
        raise ImportError("it needs 3.12 or later")
    patches.wrap(session, "_request", _request)


def _request(
    original: Callable[..., Any], session: Any, /, *args: Any, middlewares: Any = None, **kwargs: Any
) -> Any:
    theirs = session._middlewares if middlewares is None else middlewares
    return original(session, *args, middlewares=(*(theirs or ()), _middleware), **kwargs)


async def _middleware(request: Any, handler: Callable[..., Any]) -> Any:
    plain = Request(request.method, str(request.url), request.headers.items)
    return await pass_through(plain, _Client(request, handler))


@dataclass
class _Client:
    request: Any
    handler: Callable[..., Any]
    is_async = True

    async def read_body(self) -> bytes:
        body = self.request.body
        return body if isinstance(body, bytes) else bytes(await body.as_bytes())

    async def send(self) -> Any:
        return await self.handler(self.request)

    async def answer(self, reply: Reply) -> Any:
        """Have aiohttp parse the reply from a connection that leads nowhere."""
        aiohttp, loop = sys.modules["aiohttp"], asyncio.get_running_loop()
        protocol = aiohttp.client_proto.ResponseHandler(loop)
        protocol.connection_made(_Nowhere())
        protocol.set_response_params()
        protocol.force_close()
        key, connector = self.request.connection_key, self.request.session.connector
        connection = aiohttp.connector.Connection(connector, key, protocol, loop)
        response = await self.request.send(connection)
        protocol.data_received(reply.on_the_wire())
        return await response.start(connection)

    def watch(self, response: Any, listener: Listener) -> Any:
        response.content = _Watched(response.content, listener)
        return response


class _Nowhere(asyncio.Transport):
    def write(self, data: Any) -> None:
        pass

    def is_closing(self) -> bool:
        return False

    def close(self) -> None:
        pass

    abort = pause_reading = resume_reading = close


class _Watched:
    """A response's stream, each chunk of which a listener hears first."""

    def __init__(self, stream: Any, listener: Listener) -> None:
        self._stream, self._listener = stream, listener

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)

        async def read(*args: Any, **kwargs: Any) -> Any:
            return self._tell(await found(*args, **kwargs))

        if name.startswith("iter_"):
            return lambda *args: self._each(found(*args))
        return read if name.startswith("read") and inspect.iscoroutinefunction(found) else found

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._each(self._stream)

    async def _each(self, chunks: Any) -> AsyncIterator[Any]:
        async for chunk in chunks:
            yield self._tell(chunk)

    def _tell(self, got: Any) -> Any:
        self._listener(got[0] if isinstance(got, tuple) else got)
        return got
