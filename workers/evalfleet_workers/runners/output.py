"""What bypasses a trial's own record: native code, child processes, a fault's traceback."""

import codecs
import os
import select
import threading

from evalfleet_workers.execution.printing import Tail

_PIPE_BYTES = 1 << 20
"""The most that a pipe holds, so one read empties it."""


class Output:
    """The end of what a runner wrote to a pipe. `forget` and `text` are exact however far `follow` lags."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._pipe = os.fdopen(fd, "rb", buffering=0)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tail = Tail()
        self._lock = threading.Lock()

    def follow(self) -> None:
        """Keep the pipe from filling, until its last writer is gone."""
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        while not self._pipe.closed:
            readable.poll()
            with self._lock:
                if not self._read():
                    self._pipe.close()

    def forget(self) -> None:
        with self._lock:
            self._read()
            self._decoder.reset()
            self._tail = Tail()

    def text(self) -> str:
        with self._lock:
            self._read()
            return self._tail.text()

    def _read(self) -> bool:
        """Take what is waiting, and say whether more may come."""
        data = b"" if self._pipe.closed else self._pipe.read(_PIPE_BYTES)
        if data:
            self._tail.add(self._decoder.decode(data))
        return data != b""
