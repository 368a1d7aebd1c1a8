"""The socket between a worker and a runner: one JSON array a line, its first item naming the message.

Spans and evidence are JSON text already. They follow the array as they are, each after a tab.

Down: assign, run, cancel.
Up: ready, load_error, secrets, pulse, step, span, call, agent_ended, suspect, finished, retire,
waiting, permits.

`permits` is answered on a second socket, which the asking thread reads itself, so it needs no turn of the loop.
"""

import json
import socket
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from evalfleet_core.base.values import to_json

PULSE_S = 0.25
MARKER_BYTES = 32
"""The size of the file in which a runner keeps the trace id of the trial that it is executing."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sending = threading.Lock()
        self._outbox: deque[str] = deque()
        self._partial: list[bytes] = []

    def queue(self, *message: Any, texts: Iterable[str] = ()) -> None:
        """Keep it for the next write. `texts` have no tab or newline, and arrive as the message's last items."""
        self._outbox.append("\t".join((to_json(message), *texts)) + "\n")

    def send(self, *message: Any) -> None:
        """Returns once it is written."""
        self.queue(*message)
        self.flush()

    def flush(self) -> None:
        with self._sending:
            self._write()

    def post(self, *message: Any) -> None:
        """If another thread is posting, leave it to that one. Not for a channel that also `send`s."""
        self.queue(*message)
        while self._outbox and self._sending.acquire(blocking=False):
            try:
                self._write()
            finally:
                self._sending.release()

    def receive(self) -> list[list[Any]] | None:
        """Block for more data, and give the messages that it completes. None once the other side is gone."""
        try:
            data = self.connection.recv(1 << 16)
        except OSError:
            return None
        if not data:
            return None
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial = []
        self._partial.append(rest)
        return [_message(line) for line in lines]

    def _write(self) -> None:
        if lines := [self._outbox.popleft() for _ in range(len(self._outbox))]:
            self.connection.sendall("".join(lines).encode())


def _message(line: bytes) -> list[Any]:
    array, *texts = line.decode().split("\t")
    return [*json.loads(array), *texts]
