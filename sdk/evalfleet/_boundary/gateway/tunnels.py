"""Carrying a connection that needs no judging, unread."""

import base64
import socket
import threading
import urllib.request
from contextlib import suppress
from http.client import HTTPConnection
from urllib.parse import unquote, urlsplit

from evalfleet._boundary.connections import judged
from evalfleet._boundary.request import Address

CHUNK_BYTES = 2**16
CONNECT_TIMEOUT_S = 30


def connect(address: Address, *, by_proxy: bool) -> socket.socket:
    """Connect to a host, through this machine's own proxy if it has one and that is wanted."""
    proxies = urllib.request.getproxies() if by_proxy else {}
    url = proxies.get("https") or proxies.get("all")
    with judged():
        if not url or urllib.request.proxy_bypass(str(address)):
            far = socket.create_connection((address.host, address.port or 0), CONNECT_TIMEOUT_S)
        else:
            proxy = urlsplit(url if "://" in url else f"http://{url}")
            user = f"{unquote(proxy.username or '')}:{unquote(proxy.password or '')}".encode()
            headers = {"Proxy-Authorization": f"Basic {base64.b64encode(user).decode()}"}
            connection = HTTPConnection(proxy.hostname or "", proxy.port, CONNECT_TIMEOUT_S)
            connection.set_tunnel(address.host, address.port, headers if proxy.username else None)
            connection.connect()
            far = connection.sock
    far.settimeout(None)
    far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return far


def splice(near: socket.socket, far: socket.socket, open_ones: set[socket.socket]) -> None:
    """Copy each way until both ends have finished, or whoever keeps `open_ones` shuts them."""
    open_ones.add(far)
    with far:
        back = threading.Thread(target=_copy, args=(far, near), daemon=True)
        back.start()
        _copy(near, far)
        back.join()
        open_ones.discard(far)


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError), judged():
        while data := source.recv(CHUNK_BYTES):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
