"""A model's reply on its way from the provider to the caller, whichever library carries it."""

import functools
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Read = Callable[[], Awaitable[bytes]]

DECODED = "content-encoding"
"""The header that is stale where a library has decoded the body."""
_FRAMING = ("content-length", "transfer-encoding")


class Listener(Protocol):
    """One who hears a reply before the caller does. Each method may raise, and the caller then gets that error."""

    def replied(self, status: int, headers: Mapping[str, str]) -> None:
        """Hear the status, and the headers with their names in lower case."""

    def hear(self, chunk: bytes) -> bytes:
        """Return what to pass on in the chunk's place. The last chunk, and no other, is empty."""

    def end(self, error: BaseException | None) -> None:
        """Hear, once, that the reply has ended, has broken or was closed by the caller."""


class Incoming:
    """A reply whose headers have come. `read` gives a chunk of its body, or nothing at the end."""

    def __init__(
        self,
        response: Any,
        status: int,
        headers: Iterable[tuple[str, str]],
        read: Read,
        close: Callable[[], Awaitable[None]],
    ) -> None:
        self.response = response
        """The library's own object, for its adapter."""
        self.status = status
        self._given_headers = list(headers)
        self.headers = {name.lower(): value for name, value in self._given_headers}
        self.whole: bytes | None = None
        """The body as the caller gets it, if all of it had come before the reply was handed over."""
        self._read, self._close = read, close
        self._ahead: deque[bytes] = deque()
        self._listeners: Sequence[Listener] = ()
        self._ended = False

    @classmethod
    def at_hand(cls, status: int, headers: Iterable[tuple[str, str]], body: bytes) -> "Incoming":
        """Return a reply that no server is sending."""

        async def nothing() -> Any:
            return b""

        incoming = cls(None, status, headers, nothing, nothing)
        incoming._ahead += [body, b""] if body else [b""]
        return incoming

    async def read_ahead(self) -> bytes:
        """Read a chunk before the reply is handed over, and keep it for the caller."""
        chunk = await self._read()
        self._ahead.append(chunk)
        return chunk

    def watch(self, read_with: Callable[[Read], Awaitable[bytes]]) -> None:
        """Have the rest of the body read by this function, which is given the one that reads it now."""
        self._read = functools.partial(read_with, self._read)

    async def hand_over(self, listeners: Sequence[Listener]) -> None:
        self._listeners = listeners
        try:
            for listener in listeners:
                listener.replied(self.status, self.headers)
        except BaseException as error:
            await self.close(error)
            raise
        if self._ahead and not self._ahead[-1]:
            chunks = []
            while chunk := await self.read():
                chunks.append(chunk)
            self.whole = b"".join(chunks)

    def framed_headers(self, *stale: str) -> list[tuple[str, str]]:
        """Return the headers without the `stale` ones, and with the framing of the body as it is passed on."""
        kept = [(k, v) for k, v in self._given_headers if k.lower() not in (*_FRAMING, *stale)]
        if self.whole is None:
            return [*kept, ("Transfer-Encoding", "chunked")]
        return [*kept, ("Content-Length", str(len(self.whole)))]

    async def read(self) -> bytes:
        passed = b""
        try:
            while not (passed or self._ended):
                passed = chunk = self._ahead.popleft() if self._ahead else await self._read()
                for listener in self._listeners:
                    passed = listener.hear(passed) if passed else b""
                    passed += b"" if chunk else listener.hear(b"")
                if not chunk:
                    await self.close()
        except BaseException as error:
            await self.close(error)
            raise
        return passed

    def chunks(self) -> Iterator[bytes]:
        """Yield the body, to a sync client."""
        return iter(lambda: at_once(self.read()), b"")

    async def close(self, error: BaseException | None = None) -> None:
        if self._ended:
            return
        self._ended = True
        try:
            end_all(self._listeners, error)
        finally:
            await self._close()


def end_all(listeners: Sequence[Listener], error: BaseException | None) -> None:
    if listeners:
        try:
            listeners[0].end(error)
        finally:
            end_all(listeners[1:], error)


def at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine for a sync client, whose adapter never suspends it."""
    try:
        coroutine.send(None)
    except StopIteration as ended:
        return ended.value  # type: ignore[no-any-return]
    raise AssertionError("A sync client's adapter has suspended the request path.")
