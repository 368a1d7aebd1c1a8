"""The client of the routes that store and give code snapshots."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import httpx

from evalfleet_core.base.batches import batched
from evalfleet_core.base.values import to_json
from evalfleet_core.client.registry import Registry
from evalfleet_core.snapshots import compress, join_frames, snapshot_digest, split_frames

_BODY_BYTES = 900_000
_PIECES_SENT = 1000
_PIECES = "/fleet/v1/snapshots/pieces"


class Snapshots:
    """A registry's code snapshots."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def send(self, listing: Sequence[str], read: Callable[[Sequence[str]], Iterable[bytes]]) -> None:
        """Store the snapshot whose listing has these pieces. `read` gives those that the registry lacks."""
        while lacking := self._registry.call("PUT", f"snapshots/{snapshot_digest(listing)}", listing):
            for frames in batched(map(compress, read(lacking)), len, _BODY_BYTES, _PIECES_SENT):
                self._post(_PIECES, join_frames(frames), "application/octet-stream")

    def listing(self, digest: str) -> list[str]:
        """Return the digests of the pieces of a snapshot's listing."""
        return cast(list[str], self._registry.call("GET", f"snapshots/{digest}"))

    def frames(self, digests: Sequence[str]) -> list[bytes]:
        """Return these pieces, compressed."""
        return list(
            split_frames(self._post(f"{_PIECES}/read", to_json(digests).encode(), "application/json"))
        )

    def _post(self, path: str, body: bytes, content_type: str) -> bytes:
        response = self._registry.request("POST", path, body, content_type=content_type)
        # A response and its stream refer to each other, so both bodies would wait for the garbage collector.
        response.stream = httpx.ByteStream(b"")
        return response.content
