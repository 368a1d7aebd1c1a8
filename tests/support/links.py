"""The network between two processes, and what can go wrong with it."""

import asyncio
import random
import re
import threading
from collections import Counter
from contextlib import suppress

HOST = "127.0.0.1"
HTML = "text/html", b"<html><body>The proxy says no.</body></html>"

_REQUEST = re.compile(rb"(GET|POST|PUT|PATCH|DELETE) (\S+) HTTP/1\.1\r\n")
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)


class Link:
    """A relay from a free loopback port to `port`. Use it in a `with` block, and set these at any time.

    delay_s: Added to each round trip.
    loss: The chance that a reply is lost, with its connection, after the request has taken effect.
    answer: For HTTP, `answer(path, body_bytes)` may give the status with which a proxy answers in the server's
        place. It may give `(status, content_type, body)` too.
    """

    def __init__(self, port):
        self.delay_s, self.loss, self.answer = 0, 0, None
        self.hits = Counter()
        """How often a reply was `lost`, and a proxy gave each status."""
        self._to, self._chance = port, random.Random(0)
        self._holed, self._era = False, 0
        self._writers, self._tasks = set(), set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._accept, HOST, 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def via(self, url):
        """The same address, by way of this link."""
        return url.replace(f":{self._to}", f":{self.port}")

    def hole(self):
        """Swallow everything. No connection is closed, and none that is open now or made meanwhile works again."""
        self._holed = True

    def heal(self):
        """Let new connections work. On its own it is a hole of no length."""
        self._era += 1
        self._holed = False

    async def _close(self):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _accept(self, from_client, to_client):
        era, writers = self._era, {to_client}
        self._tasks.add(asyncio.current_task())
        self._writers |= writers

        def is_dead():
            return self._holed or era < self._era

        def close():
            for writer in writers:
                writer.close()
            self._writers -= writers

        async def carry(reader, writer, is_reply):
            while data := await _read(reader):
                if is_dead():
                    continue
                if is_reply and self._chance.random() < self.loss:
                    self.hits["lost"] += 1
                    break
                if is_reply or not await self._intercepted(data, reader, to_client):
                    self._later(lambda data=data: writer.is_closing() or writer.write(data))
            if not is_dead():
                self._later(close)

        try:
            if is_dead():
                await carry(from_client, None, False)
                return close()
            from_server, to_server = await asyncio.open_connection(HOST, self._to)
            writers.add(to_server)
            self._writers |= writers
            await asyncio.gather(carry(from_client, to_server, False), carry(from_server, to_client, True))
        except OSError:
            close()
        finally:
            self._tasks.discard(asyncio.current_task())

    def _later(self, action):
        self._loop.call_later(self.delay_s / 2, action) if self.delay_s else action()

    async def _intercepted(self, data, reader, to_client):
        answer = self.answer
        if not (answer and (request := _REQUEST.match(data))):
            return False
        head, _, begun = data.partition(b"\r\n\r\n")
        size = int(length[1]) if (length := _LENGTH.search(head)) else 0
        if not (given := answer(request[2].decode(), size)):
            return False
        status, content_type, body = given if isinstance(given, tuple) else (given, *HTML)
        with suppress(asyncio.IncompleteReadError):
            await reader.readexactly(size - len(begun))
        self.hits[status] += 1
        head = f"HTTP/1.1 {status} No\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
        to_client.write(head.encode() + body)
        return True


async def _read(reader):
    try:
        return await reader.read(1 << 18)
    except OSError:
        return b""
