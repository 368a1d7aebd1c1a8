"""An eval's `stubs` and `allow`, in the form in which the boundary consults them."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from evalfleet._boundary.request import Address, Location, Request, canonical_host, locate
from evalfleet_core.base.errors import InputError

EVERYTHING = "*"
UNAVAILABLE: Any = type("Unavailable", (), {"__repr__": lambda self: "UNAVAILABLE"})()
"""The value of a stub that is known by its key alone, as a function is in a spawned process. It blocks."""

_METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE")
_HOST_AND_PORT = re.compile(r"(\[[^\]]+\]|[^:]+):(\d+)")
_AS_HTTP = {"ws": "http", "wss": "https"}


class UrlPrefix(NamedTuple):
    """The start of a URL, perhaps with a method. In its host or a segment of its path, `*` matches any text."""

    method: str | None
    location: Location
    pattern: re.Pattern[str]

    def covers(self, request: Request) -> bool:
        ours, theirs = self.location, request.location
        return (
            self.method in (None, request.method)
            and _AS_HTTP.get(ours.scheme, ours.scheme) == _AS_HTTP.get(theirs.scheme, theirs.scheme)
            and _covers(ours.address, theirs.address)
            and self.pattern.match(f"{theirs.path}?{theirs.query}") is not None
        )


def is_url_key(key: str) -> bool:
    """Say whether a stub's key is meant as `METHOD URL`."""
    return "://" in key or (" " in key and key.partition(" ")[0] in _METHODS)


def url_prefix(entry: str, *, whole_segments: bool) -> UrlPrefix:
    """Read `[METHOD] URL`. This raises ValueError with a clause that says what is wrong."""
    method, _, url = entry.strip().rpartition(" ")
    method = method.strip().upper()
    if method and method not in _METHODS:
        raise ValueError(f"its method is not one of {', '.join(_METHODS)}")
    location = locate(url)
    if not location.address.host:
        raise ValueError("its URL has no scheme and host")
    start = f"{location.path}?{location.query}" if location.query else location.path
    pattern = "[^/?]*".join(map(re.escape, start.split("*")))
    # Allowing /search must not allow /search-and-destroy.
    if whole_segments and not start.endswith("/"):
        pattern += "(?=[/?&]|$)"
    return UrlPrefix(method or None, location, re.compile(pattern))


class Allow:
    """What may act for real. A bare word may be a tool's name or a host, and counts as both."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self.entries = list(entries)
        self.everything = EVERYTHING in self.entries
        self.names: set[str] = set()
        self.addresses: list[Address] = []
        self._urls: list[UrlPrefix] = []
        for entry in self.entries:
            try:
                self._add(entry)
            except ValueError as reason:
                raise InputError(
                    f"In allow, {entry!r} is not a tool's name, a host, host:port or a URL prefix: {reason}."
                ) from None

    def _add(self, entry: str) -> None:
        if "://" in entry:
            prefix = url_prefix(entry, whole_segments=True)
            self._urls.append(prefix)
            if prefix.location.scheme not in ("http", "https"):
                self.addresses.append(prefix.location.address)
        elif entry.startswith(("/", "@")):
            self.addresses.append(Address(entry, None))
        elif "/" in entry and "." in entry.partition("/")[0].replace(":", "."):
            raise ValueError("a URL starts with https:// or http://")
        elif found := _HOST_AND_PORT.fullmatch(entry):
            self.addresses.append(Address(found[1].strip("[]"), int(found[2])))
        elif entry != EVERYTHING:
            self.names.add(entry)
            self.addresses.append(Address(entry, None))

    def covers_address(self, address: Address) -> bool:
        return self.everything or any(_covers(allowed, address) for allowed in self.addresses)

    def covers_request(self, request: Request) -> bool:
        return self.covers_address(request.location.address) or self.covers_url(request)

    def covers_url(self, request: Request) -> bool:
        """Say whether a URL prefix covers it. A bucket is no host, so a prefix within it does not open it all."""
        return self.everything or any(url.covers(request) for url in self._urls)

    def url_addresses(self) -> list[Address]:
        return [url.location.address for url in self._urls]


def _covers(allowed: Address, actual: Address) -> bool:
    return allowed.port in (None, actual.port) and fnmatchcase(
        canonical_host(actual.host), canonical_host(allowed.host)
    )


class Policy:
    """What an eval answers itself, and what it lets through."""

    def __init__(
        self, stubs: Mapping[str, Any] | None = None, allow: Iterable[str] = (), *, reading: bool = False
    ) -> None:
        self.stubs = stubs or {}
        self.allow = Allow(allow)
        self.reading = reading
        """Whether the eval's cases are being read, which may take any connection."""
        keys = sorted(filter(is_url_key, self.stubs), key=lambda key: -len(key.rpartition(" ")[2]))
        self._urls = [(key, _stubbed_url(key)) for key in keys]

    def stub_for(self, request: Request) -> str | None:
        """Return the key of the longest stub that covers the request."""
        return next((key for key, prefix in self._urls if prefix.covers(request)), None)

    def stubbed_addresses(self) -> list[Address]:
        return [prefix.location.address for _, prefix in self._urls]

    def has_stub_at(self, address: Address) -> bool:
        return any(_covers(stubbed, address) for stubbed in self.stubbed_addresses())


def _stubbed_url(key: str) -> UrlPrefix:
    try:
        prefix = url_prefix(key, whole_segments=False)
        if prefix.method is None:
            raise ValueError("it has no method")
        if prefix.location.scheme not in ("http", "https"):
            raise ValueError("only an HTTP request can be answered")
    except ValueError as reason:
        raise InputError(
            f"The stub {key!r} can match no request: {reason}. Write it as 'POST https://pay.example.com/refunds'."
        ) from None
    return prefix
