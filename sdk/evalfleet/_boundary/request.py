"""An HTTP request and a reply, whichever library they belong to."""

import functools
import json
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1"})


class Address(NamedTuple):
    """Where a connection goes: a host and a port, or the path of a Unix socket with no port."""

    host: str
    port: int | None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host and not self.host.startswith(("/", "@")) else self.host
        return host if self.port is None else f"{host}:{self.port}"


def canonical_host(host: str) -> str:
    host = host.lower().strip("[]").removesuffix(".")
    return "localhost" if host in _LOOPBACK else host


class Location(NamedTuple):
    """A URL in parts, without its credentials. The path has no dot segments."""

    scheme: str
    address: Address
    path: str
    query: str

    @property
    def origin(self) -> str:
        return _origin(self.scheme, self.address)


@functools.lru_cache(maxsize=64)
def _origin(scheme: str, address: Address) -> str:
    is_default = address.port == _DEFAULT_PORTS.get(scheme)
    return f"{scheme}://{Address(address.host, None) if is_default else address}"


@functools.lru_cache(maxsize=64)
def locate(url: str) -> Location:
    """Split a URL. This raises ValueError if its host or port is malformed."""
    parts = urlsplit(url)
    path = posixpath.normpath(parts.path) if "/." in parts.path else parts.path
    address = Address(parts.hostname or "", parts.port or _DEFAULT_PORTS.get(parts.scheme))
    return Location(parts.scheme, address, path or "/", parts.query)


@dataclass
class Request:
    """A request that is about to be sent. A `METHOD URL` stub that is a function is given one."""

    method: str
    url: str
    read_headers: Callable[[], Iterable[tuple[Any, Any]]] = field(default=tuple, repr=False)
    body: bytes = field(default=b"", repr=False)
    """Empty until a rule or a stub needs it, since it may be an upload of any size."""
    parse: Callable[[bytes], Any] = field(default=json.loads, repr=False, compare=False)

    @functools.cached_property
    def headers(self) -> dict[str, str]:
        """The headers, with their names in lower case."""
        given = chain.from_iterable(self.read_headers())
        texts = [each.decode("latin-1") if isinstance(each, bytes) else str(each) for each in given]
        return dict(zip(map(str.lower, texts[::2]), texts[1::2], strict=True))

    @functools.cached_property
    def location(self) -> Location:
        return locate(self.url)

    @property
    def path(self) -> str:
        return self.location.path

    def json(self) -> Any:
        """Return the body as JSON, or None if it is not."""
        return self._json if self.body else None

    @functools.cached_property
    def _json(self) -> Any:
        try:
            return self.parse(self.body)
        except (ValueError, RecursionError):
            return None


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


class Reply(NamedTuple):
    """A whole reply that no server gave."""

    status: int
    headers: dict[str, str]
    body: bytes

    def on_the_wire(self) -> bytes:
        return head_on_the_wire(self.status, self.headers.items()) + self.body


def head_on_the_wire(status: int, headers: Iterable[tuple[str, str]]) -> bytes:
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    lines = [f"HTTP/1.1 {status} {phrase}", *(f"{name}: {value}" for name, value in headers), "", ""]
    return "\r\n".join(lines).encode("latin-1")


def headers_for(body: bytes, headers: Iterable[tuple[Any, Any]]) -> dict[str, str]:
    """Return a request's headers as they must be with another body."""
    stale = ("content-length", "transfer-encoding")
    kept = {_text(name): _text(value) for name, value in headers if _text(name).lower() not in stale}
    return {**kept, "Content-Length": str(len(body))}
