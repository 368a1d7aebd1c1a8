"""The spans that a trial keeps: all of them, or past a limit its first and its last."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Span
from evalfleet_workers.job import EncodedSpans
from evalfleet_workers.tracing.pooling import PoolWriter

MAX_SPANS = 10_000
MAX_TRACE_BYTES = 16_000_000
"""As pooled, so a message counts once."""
_START_SHARE = 1 / 2
_STRETCH_SHARE = 1 / 8
_LEAST_ROOM = 1 / 4

Listener = Callable[[str, str], None]
"""A function that hears the id and text of each span and pool entry. An empty text says that it is dropped."""


class Sink(Protocol):
    """What keeps a trial's spans. It asks for each one's body only when it encodes it, with others."""

    trace_id: int

    def begin(self, span_id: int, describe: Callable[[], Span]) -> None: ...

    def finish(self, span_id: int, chars: int = 0) -> None: ...


@dataclass
class _Stretch:
    """Spans that ended one after another, with their pool entries. They are dropped together or not at all."""

    writer: PoolWriter
    items: EncodedSpans = field(default_factory=list)
    spans: int = 0
    size: int = 0


class KeptSpans:
    """One try's ended spans, encoded. Its caller holds a lock.

    The first stretch always stays, and each later one copies only from that and from itself. So the oldest of the
    later ones can be dropped as the trace fills up.
    """

    def __init__(self) -> None:
        self._settled: EncodedSpans = []
        self._own: EncodedSpans = []
        self._stretches = deque([_Stretch(PoolWriter())])
        self._room = 1.0
        """The share of the limits that the stretches may take."""
        self._spans = self._size = 0

    def add_own(self, span: Span) -> tuple[str, str]:
        """Add one of evalfleet's own spans, which is kept past any limit."""
        self._own.append(encoded := (span["span_id"], to_json(span)))
        return encoded

    def add_entries(self, entries: EncodedSpans) -> None:
        self._own += entries

    def add(self, span: Span, listener: Listener | None) -> int:
        """Add a span, and return how many were dropped to make room."""
        stretches = self._stretches
        stretch, share = stretches[-1], _START_SHARE if len(stretches) == 1 else _STRETCH_SHARE
        if _used(stretch.spans, stretch.size) >= share * self._room:
            stretches.append(stretch := _Stretch(stretches[0].writer.branch()))
            if len(stretches) > 2:
                stretches[-2].writer = PoolWriter()  # Its sources are of no more use.
        items = stretch.writer.encode(span)
        size = sum(len(text) for _, text in items)
        stretch.items += items
        stretch.spans, stretch.size = stretch.spans + 1, stretch.size + size
        self._spans, self._size = self._spans + 1, self._size + size
        if listener:
            for name, text in items:
                listener(name, text)
        count = self._spans
        while _used(self._spans, self._size) > self._room and len(stretches) > 2:
            self._drop(stretches[1], listener)
            del stretches[1]
        return count - self._spans

    def settle(self) -> None:
        """Keep all that is there for good, as when the agent has ended. What follows has the room that is left."""
        if self._spans:
            self._settled += (item for stretch in self._stretches for item in stretch.items)
            self._stretches = deque([_Stretch(self._stretches[-1].writer)])
            self._room = max(_LEAST_ROOM, self._room - _used(self._spans, self._size))
            self._spans = self._size = 0

    def take(self) -> EncodedSpans:
        """Return what has not been taken yet, with evalfleet's own spans last."""
        self.settle()
        taken, self._settled, self._own = self._settled + self._own, [], []
        return taken

    def _drop(self, stretch: _Stretch, listener: Listener | None) -> None:
        self._spans, self._size = self._spans - stretch.spans, self._size - stretch.size
        if listener:
            # The last first, so that whatever a crash leaves with the listener still has its entries.
            for name, _ in reversed(stretch.items):
                listener(name, "")


def _used(spans: int, size: int) -> float:
    return max(spans / MAX_SPANS, size / MAX_TRACE_BYTES)
