"""The embedded server replaces two of uvicorn's own methods. This fails when they shift."""

import socket
import threading

import uvicorn
from starlette.responses import Response

from evalfleet_registry.http.uvicorn_server import EmbeddedServer


def test_it_serves_without_polling_and_closes_its_connections_when_stopped(monkeypatch):
    stock = []
    for name in ("main_loop", "shutdown", "on_tick"):
        monkeypatch.setattr(uvicorn.Server, name, lambda *_, name=name, **__: stock.append(name))
    server = EmbeddedServer(Response("here"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        with socket.create_connection(listener.getsockname(), timeout=20) as client:
            client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 200"
            server.stopped.set_result(None)
            assert client.makefile("rb").read().endswith(b"here")
        thread.join(20)
        assert (thread.is_alive(), listener.fileno(), stock) == (False, -1, [])
