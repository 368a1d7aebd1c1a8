"""A gateway's listening sockets, and the threads that serve them as part of a trial."""

import contextvars
import os
import selectors
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from evalfleet._boundary.gateway.forwarding import Terms
from evalfleet._boundary.gateway.session import Session
from evalfleet._boundary.request import Address

_BACKLOG = 1024
_OUT_OF_DESCRIPTORS_S = 0.05


def on_loopback() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)


class Gateway:
    """It serves from when it is made, in its maker's context, so what passes it is that trial's.

    Each listener stands for an address, or for None if it is the proxy.
    """

    def __init__(self, listeners: Mapping[socket.socket, Address | None], terms: Terms) -> None:
        self.context = contextvars.copy_context()
        self._listeners, self._terms = listeners, terms
        self._connections: set[socket.socket] = set()
        self._serving: set[threading.Thread] = set()
        self._closing, self._close = os.pipe()
        self._accepting = threading.Thread(target=self._accept, name="evalfleet-gateway", daemon=True)
        # In no context, or it would count as a thread that the trial has left behind.
        contextvars.Context().run(self._accepting.start)

    def close(self, patience_s: float = 0) -> None:
        """Stop serving. A reply's end may yet be on its way to the meter, which is what the patience is for."""
        os.write(self._close, b".")
        self._accepting.join()
        for descriptor in (self._close, self._closing):
            os.close(descriptor)
        for listener in self._listeners:
            listener.close()
        for connection in self._connections.copy():
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        deadline = time.monotonic() + patience_s
        for thread in self._serving.copy() if patience_s else ():
            thread.join(max(0, deadline - time.monotonic()))

    def _accept(self) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._closing, selectors.EVENT_READ)
            for listener in self._listeners:
                listener.setblocking(False)
                selector.register(listener, selectors.EVENT_READ, listener)
            while all(ready := [key.data for key, _ in selector.select()]):
                for listener in ready:
                    try:
                        self._take(listener)
                    except (OSError, RuntimeError):
                        time.sleep(_OUT_OF_DESCRIPTORS_S)

    def _take(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connections.add(connection)
        session = Session(connection, self._terms, lambda: self.context.copy(), self._connections)

        def serve() -> None:
            self._serving.add(thread)
            try:
                session.serve(self._listeners[listener])
            finally:
                self._serving.discard(thread)

        thread = threading.Thread(target=serve, name="evalfleet-gateway", daemon=True)
        thread.start()
