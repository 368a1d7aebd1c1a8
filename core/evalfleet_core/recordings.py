"""A recording: a trial's model exchanges, from which the same requests can be answered again.

It is made of *parts*, each a JSON array of exchanges. While a trial runs, the registry is sent a part as often as calls
end. A finished trial's parts are entries of its trace's pool.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from evalfleet_core.base.ids import random_bits

ENTRY_PREFIX = "~!"
"""How the id of a pool entry starts that is a part, and that no span refers to."""
MAX_RECORDING_CHARS = 8_000_000
"""For each asker."""

Asker = str
"""Who made a request: the `agent`, the `scorers`, the `environment`, or a role, as in `role user`."""
Flaw = Literal["failed", "cut", "unanswered", "secret", "unkept"]
"""The reply was an error, or was not read to its end. With the others there is no body: none came, it held a secret,
or it was past the limit or in an unknown encoding."""


class Exchange(NamedTuple):
    """One request to a model, and the reply that its caller got."""

    asker: Asker
    request: str
    """A digest of the request, without its address and its credentials."""
    occurrence: int
    """Its place among the asker's requests that have this digest."""
    origin: str
    status: int | None
    form: dict[str, str]
    """The reply's content type, and any usage that its provider gives beside the body."""
    body: str | None
    is_packed: bool
    """Whether `body` is zlib in Base64. A stream is, since it repeats its envelope for every few characters."""
    flaw: Flaw | None
    ended_ms: int
    duration_ms: int
    span_id: str | None
    settings: str | None
    """The request's JSON without its conversation, redacted. In a part, a repeat is only its `settings_mark`."""

    @property
    def key(self) -> str:
        """What tells it from its asker's other exchanges."""
        return f"{self.request}-{self.occurrence:09}"

    @property
    def started_ms(self) -> int:
        return self.ended_ms - self.duration_ms

    def content(self) -> bytes:
        assert self.body is not None, "the caller has looked at `flaw`"
        return zlib.decompress(b64decode(self.body)) if self.is_packed else self.body.encode()


def packed(content: bytes) -> str:
    return b64encode(zlib.compress(content, 3)).decode()


def settings_mark(settings: str) -> str:
    return f"#{zlib.crc32(settings.encode()):x}"


def exchanges_in(parts: Iterable[str]) -> list[Exchange]:
    """Read parts. Where two have the same occurrence of a request, as two tries may, the later one stands."""
    found: dict[tuple[str, str, int], Exchange] = {}
    marked: dict[str, str] = {}
    for part in parts:
        for one in map(Exchange._make, json.loads(part)):
            if one.settings and not one.settings.startswith("#"):
                marked[settings_mark(one.settings)] = one.settings
            settings = marked.get(one.settings) if one.settings and one.settings[0] == "#" else one.settings
            found[one[:3]] = one._replace(settings=settings)
    return list(found.values())


def entry_of(part: str) -> tuple[str, str]:
    """Return a part as the id and the recipe of a pool entry."""
    return f"{ENTRY_PREFIX}{random_bits(48):012x}", f"[{len(part)}]{part}"


def parts_in(entries: Mapping[str, str]) -> list[str]:
    """Return the recording in a trace's pool."""
    return [recipe.partition("]")[2] for name, recipe in entries.items() if name.startswith(ENTRY_PREFIX)]
