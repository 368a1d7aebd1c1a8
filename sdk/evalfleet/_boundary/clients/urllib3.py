"""The adapter for urllib3, and so for requests and boto3."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from evalfleet._boundary.clients.http_client import is_repeatable, listen_to_reads, parsed, whole_body
from evalfleet._boundary.path import Listener, pass_through_sync
from evalfleet._boundary.request import Address, Reply, Request
from evalfleet._runtime.patches import patches


def install() -> None:
    pool = sys.modules["urllib3"].HTTPConnectionPool
    names = list(inspect.signature(pool.urlopen).parameters)[1:]

    def urlopen(original: Callable[..., Any], pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        url = given["url"]
        if url.startswith("/"):  # Otherwise it is going to a proxy.
            url = f"{pool.scheme}://{Address(pool.host.strip('[]'), pool.port)}{url}"
        headers = (given.get("headers") or pool.headers).items
        client = _Client(functools.partial(original, pool), given)
        return pass_through_sync(Request(given["method"].upper(), url, headers), client)

    patches.wrap(pool, "urlopen", urlopen)


@dataclass
class _Client:
    urlopen: Callable[..., Any]
    given: dict[str, Any]
    is_async = False

    async def read_body(self) -> bytes:
        whole = whole_body(body := self.given.get("body"))
        if not is_repeatable(body):
            self.given.update(body=whole, body_pos=None)
        return whole

    async def send(self) -> Any:
        return self.urlopen(**self.given)

    async def answer(self, reply: Reply) -> Any:
        source = parsed(reply, self.given["method"])
        return sys.modules["urllib3"].HTTPResponse(
            source,
            reply.headers,
            reply.status,
            reason=source.reason,
            original_response=source,
            preload_content=self.given.get("preload_content", True),
            request_method=self.given["method"],
            request_url=self.given["url"],
        )

    def watch(self, response: Any, listener: Listener) -> Any:
        # A retry is a call of `urlopen` within this one, which has watched the response already.
        if "read" in vars(response):
            return response
        read_chunked = response.read_chunked

        def chunks(*args: Any, **kwargs: Any) -> Iterator[bytes]:
            for chunk in read_chunked(*args, **kwargs):
                listener(chunk)
                yield chunk

        response.read_chunked = chunks
        listen_to_reads(response, listener, "read", "read1")
        if self.given.get("preload_content", True):
            listener(response.data)
        return response
