"""Keeping what a trial prints with that trial."""

import io
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from opentelemetry import context

from evalfleet_core.base.values import redact
from evalfleet_workers.job import MAX_PRINTED_CHARS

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
    """A stream that passes what a trial writes to that trial's `Tail`."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self._pid = os.getpid()

    def write(self, text: str) -> int:
        tail = context.get_value(CONTEXT_KEY)
        # A forked child has only a copy of the tail, which nobody will read.
        if isinstance(tail, Tail) and isinstance(text, str) and os.getpid() == self._pid:
            tail.add(text)
            if tail.echo:
                self.stream.write(redact(text))
            return len(text)
        return self.stream.write(text)

    def close(self) -> None:
        """Stay open, since other trials are still writing."""

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class _Unclosable(io.FileIO):
    """A file that stays open when an agent's own wrapper around `sys.stdout.buffer` is collected."""

    def close(self) -> None:
        pass


def _reopened(name: str) -> TextIO:
    """Reopen a stream on its own descriptor, to take any text, and with no buffer whose lock a fork could copy."""
    raw = _Unclosable(os.dup(getattr(sys, name).fileno()), "w")
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


@contextmanager
def routed(shared: bool = False) -> Iterator[None]:
    """Send what is written to `sys.stdout` and `sys.stderr` to the writer's trial.

    `shared` is for a runner, where no trial may spoil these streams for the others.
    """
    streams = {name: _reopened(name) if shared else getattr(sys, name) for name in ("stdout", "stderr")}
    ours = {name: _Routed(stream) for name, stream in streams.items() if not isinstance(stream, _Routed)}
    vars(sys).update(ours)
    try:
        yield
    finally:
        vars(sys).update({name: streams[name] for name in ours if getattr(sys, name) is ours[name]})
