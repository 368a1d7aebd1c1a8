"""The adapter for urllib3, and so for requests, boto3 and pip."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from evalfleet._boundary.clients.http_client import is_repeatable, parsed, passed_on, whole_body
from evalfleet._boundary.incoming import DECODED, Incoming
from evalfleet._boundary.path import pass_through_sync
from evalfleet._boundary.request import Address, Reply, Request, headers_for
from evalfleet._runtime.patches import patches

_UNFRAMED_BYTES = 512
"""How much to wait for at a time, of a body that only its connection's end delimits."""


def install(name: str = "urllib3") -> None:
    library = sys.modules[name]
    pool = library.HTTPConnectionPool
    names = list(inspect.signature(pool.urlopen).parameters)[1:]

    def urlopen(original: Callable[..., Any], pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        url = given["url"]
        if url.startswith("/"):  # Otherwise it is going to a proxy.
            url = f"{pool.scheme}://{Address(pool.host.strip('[]'), pool.port)}{url}"
        headers = (given.get("headers") or pool.headers).items
        client = _Client(library, functools.partial(original, pool), given, headers)
        return pass_through_sync(Request(given["method"].upper(), url, headers), client)

    patches.wrap(pool, "urlopen", urlopen)


install_pips = functools.partial(install, "pip._vendor.urllib3")


@dataclass
class _Client:
    library: Any
    urlopen: Callable[..., Any]
    given: dict[str, Any]
    read_headers: Callable[[], Any]
    is_async = False

    async def read_body(self) -> bytes:
        whole = whole_body(body := self.given.get("body"))
        if not is_repeatable(body):
            self.given.update(body=whole, body_pos=None)
        return whole

    async def send(self) -> Any:
        return self.urlopen(**self.given)

    async def answer(self, reply: Reply) -> Any:
        return self._response(parsed(reply, self.given["method"]))

    async def open(self, body: bytes | None) -> Incoming:
        if body is not None:
            self.given.update(body=body, headers=headers_for(body, self.read_headers()), chunked=False)
        response = self.urlopen(**self.given | {"preload_content": False, "release_conn": False})
        is_framed = response.chunked or response.length_remaining is not None
        chunks = filter(None, response.stream(None if is_framed else _UNFRAMED_BYTES, decode_content=True))

        async def read() -> bytes:
            return next(chunks, b"")

        async def close() -> None:
            if response.connection:  # It is given back by itself at the body's end.
                response.close()
                response.release_conn()

        return Incoming(response, response.status, response.headers.iteritems(), read, close)

    async def deliver(self, incoming: Incoming) -> Any:
        return self._response(passed_on(incoming, DECODED))

    def _response(self, source: Any) -> Any:
        return self.library.HTTPResponse(
            source,
            source.getheaders(),
            source.status,
            source.version,
            reason=source.reason,
            original_response=source,
            preload_content=self.given.get("preload_content", True),
            request_method=self.given["method"],
            request_url=self.given["url"],
        )
