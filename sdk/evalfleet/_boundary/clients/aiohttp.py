"""The adapter for aiohttp, as the last of each request's middlewares."""

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from evalfleet._boundary.incoming import Incoming
from evalfleet._boundary.path import pass_through
from evalfleet._boundary.request import Reply, Request
from evalfleet._runtime.patches import patches

_BUFFER_BYTES = 2**16
_NO_FLOW_CONTROL = SimpleNamespace(connected=True, pause_reading=dict, resume_reading=dict)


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

    async def open(self, body: bytes | None) -> Incoming:
        if body is not None:
            await self.request.update_body(body)
        response = await self.send()

        async def close() -> None:
            if response.connection:  # It is given back by itself at the body's end.
                response.connection.close()

        return Incoming(response, response.status, response.headers.items(), response.content.readany, close)

    async def deliver(self, incoming: Incoming) -> Any:
        """Give the response another body to read, which a task fills if it is still coming."""
        loop = asyncio.get_running_loop()
        body = _body_type()(_NO_FLOW_CONTROL, _BUFFER_BYTES, loop=loop)
        incoming.response.content = body
        if incoming.whole is None:
            body.filling = loop.create_task(_fill(body, incoming))
        else:
            body.feed_data(incoming.whole)
            body.feed_eof()
        return incoming.response


@functools.cache
def _body_type() -> Any:
    class Body(sys.modules["aiohttp"].StreamReader):  # type: ignore[misc]
        filling: asyncio.Task[None] | None = None

        def set_exception(self, *args: Any) -> None:
            """Take an error, which is also how a response tells its body that it was closed."""
            super().set_exception(*args)
            if self.filling:
                self.filling.cancel()

    return Body


async def _fill(body: Any, incoming: Incoming) -> None:
    try:
        while chunk := await incoming.read():
            body.feed_data(chunk)
    except asyncio.CancelledError:
        raise
    except BaseException as error:
        body.filling = None
        body.set_exception(error)
    else:
        body.filling = None
        body.feed_eof()


class _Nowhere(asyncio.Transport):
    def write(self, data: Any) -> None:
        pass

    def is_closing(self) -> bool:
        return False

    def close(self) -> None:
        pass

    abort = pause_reading = resume_reading = close
