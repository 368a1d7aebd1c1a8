"""The tools that a trial's model has asked for. Replies are read for them in batches, which costs half as much."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evalfleet._boundary.rules.replies import Asked, ToolRequests

_MAX_REQUESTS = 10_000
_BATCH_BYTES = 100_000


class AskedTools:
    """The requests so far, in the order in which they were heard."""

    def __init__(self) -> None:
        self._asked: list[Asked] = []
        self._unread: list[tuple[ToolRequests, bytes]] = []
        self._unread_bytes = 0
        self._lock = threading.RLock()

    def __iter__(self) -> Iterator[Asked]:
        self._read()
        return iter(self._asked.copy())

    def add(self, asked: Asked) -> None:
        if len(self._asked) < _MAX_REQUESTS:
            self._asked.append(asked)

    def read_later(self, reply: ToolRequests, chunk: bytes) -> None:
        with self._lock:
            self._unread.append((reply, chunk))
            self._unread_bytes += len(chunk)
            if self._unread_bytes > _BATCH_BYTES:
                self._read()

    def _read(self) -> None:
        if not self._unread:
            return
        with self._lock:
            unread, self._unread, self._unread_bytes = self._unread, [], 0
            for reply, chunk in unread:
                for asked in reply.feed(chunk):
                    self.add(asked)
