"""Keeping what a trial prints with that trial."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from opentelemetry import context

from evalfleet._values import redact
from evalfleet_workers.execution.job import MAX_PRINTED_CHARS

CONTEXT_KEY = "evalfleet.printed"


class Tail:
    """The end of a text of any length."""

    def __init__(self, echo: bool = False) -> None:
        self.echo = echo
        """Whether the text also goes to the real stream."""
        self._parts: deque[str] = deque()
        self._chars = 0

    def add(self, text: str) -> None:
        # Twice the limit is kept, so that a secret is redacted before the cut can split it.
        self._parts.append(text[-2 * MAX_PRINTED_CHARS :])
        self._chars += min(len(text), 2 * MAX_PRINTED_CHARS)
        while self._chars > 4 * MAX_PRINTED_CHARS:
            self._chars -= len(self._parts.popleft())

    def text(self) -> str:
        text = redact("".join(self._parts.copy()))
        return (
            text if len(text) <= MAX_PRINTED_CHARS else f"[earlier output cut]\n{text[-MAX_PRINTED_CHARS:]}"
        )


class _Routed:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        tail = context.get_value(CONTEXT_KEY)
        if isinstance(tail, Tail) and isinstance(text, str):
            tail.add(text)
            if not tail.echo:
                return len(text)
        return self.stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def routed() -> Iterator[None]:
    """Send what is written to `sys.stdout` and `sys.stderr` to the writer's trial."""
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    ours = {name: _Routed(stream) for name, stream in streams.items() if not isinstance(stream, _Routed)}
    vars(sys).update(ours)
    try:
        yield
    finally:
        vars(sys).update({name: streams[name] for name in ours if getattr(sys, name) is ours[name]})
