"""One connection from a program: a proxy's requests, a tunnel, or the HTTPS within one."""

import contextvars
import hmac
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

import h11

from evalfleet._boundary.blocks import block
from evalfleet._boundary.children.detour import TOKEN_HEADER
from evalfleet._boundary.connections import judged
from evalfleet._boundary.gateway import authority, tunnels
from evalfleet._boundary.gateway.forwarding import Answer, Terms, forwarded
from evalfleet._boundary.gateway.providers import routed
from evalfleet._boundary.request import Address, canonical_host, locate
from evalfleet_core.base.errors import SideEffectBlocked

_MAX_BODY_BYTES = 256_000_000
_SILENCE_S = 5
"""How long a program may wait for the server to speak first, before we take it that this is not HTTP."""
_TLS_HANDSHAKE = b"\x16"
_HTTP_STARTS = (b"GET ", b"HEAD", b"POST", b"PUT ", b"PATC", b"DELE", b"OPTI")
_HTTPS_PORT = 443
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Session:
    """Each request runs in the context that `context` then gives. The gateway shuts `open_ones` as it closes."""

    def __init__(
        self,
        connection: socket.socket,
        terms: Terms,
        context: Callable[[], contextvars.Context],
        open_ones: set[socket.socket],
    ) -> None:
        self._socket, self._terms, self._context, self._open_ones = connection, terms, context, open_ones
        self._http = h11.Connection(h11.SERVER)

    def serve(self, address: Address | None) -> None:
        """Serve a connection that was made to the proxy, or else straight to what stands for this address."""
        try:
            with suppress(OSError, ValueError, h11.ProtocolError, SideEffectBlocked):
                if address is None:
                    self._speak(None)
                elif self._context().run(self._terms.is_tunnelled, address):
                    far = tunnels.connect(address, by_proxy=address.port == _HTTPS_PORT)
                    tunnels.splice(self._socket, far, self._open_ones)
                else:
                    self._look_into(address)
        finally:
            self._open_ones.discard(self._socket)
            self._socket.close()

    def _speak(self, origin: str | None) -> None:
        self._http = http = h11.Connection(h11.SERVER)
        while isinstance(head := self._next(), h11.Request):
            if head.method == b"CONNECT" and origin is None:
                return self._connect(head)
            self._context().run(self._exchange, head, origin)
            if (http.our_state, http.their_state) != (h11.DONE, h11.DONE):
                return
            http.start_next_cycle()

    def _exchange(self, head: h11.Request, origin: str | None) -> None:
        if self._http.they_are_waiting_for_100_continue:
            self._write(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(piece := self._next(), h11.Data):
            body += piece.data
            if len(body) > _MAX_BODY_BYTES:
                return self._reply(Answer.error(413, "The gateway reads at most 256 MB. Allow the host."))
        if (url := self._url_of(head.target.decode("latin-1"), origin)) is None:
            return self._reply(Answer.error(404, "This is evalfleet's gateway. Use a base-URL variable."))
        with forwarded(
            self._terms, head.method.decode(), url, head.headers.raw_items(), bytes(body)
        ) as answer:
            self._reply(answer)

    def _url_of(self, target: str, origin: str | None) -> str | None:
        if target.startswith("/"):
            return origin + target if origin else routed(target)
        # A program may use the proxy for a base URL too.
        parts = urlsplit(target)
        if self._is_own(locate(target).address):
            return routed(parts._replace(scheme="", netloc="").geturl())
        return target

    def _is_own(self, address: Address) -> bool:
        return canonical_host(address.host) == "localhost" and address.port == self._socket.getsockname()[1]

    def _connect(self, head: h11.Request) -> None:
        self._next()
        address = locate(f"https://{head.target.decode('latin-1')}").address
        shown, token = dict(head.headers).get(TOKEN_HEADER.encode(), b""), self._terms.token
        is_judged = token is not None and hmac.compare_digest(shown, token.encode())
        established = h11.Response(status_code=200, headers=[], reason="OK")
        if self._is_own(address):
            self._write(established)
            return self._speak(None)
        if not (is_judged or self._context().run(self._terms.is_tunnelled, address)):
            self._write(established)
            return self._look_into(address)
        try:
            far = tunnels.connect(address, by_proxy=not is_judged)
        except OSError as error:
            return self._reply(Answer.error(502, f"Cannot connect to {address}: {error}"))
        self._write(established)
        tunnels.splice(self._socket, far, self._open_ones)

    def _look_into(self, address: Address) -> None:
        """Judge each request on a connection, or block it if it does not carry HTTP that we can read."""
        self._socket.settimeout(_SILENCE_S)
        try:
            start = self._socket.recv(4, socket.MSG_PEEK)
        except TimeoutError:
            start = b"?"
        self._socket.settimeout(None)
        if start.startswith(_HTTP_STARTS):
            self._speak(f"http://{address}")
        elif start.startswith(_TLS_HANDSHAKE):
            self._speak_tls(address)
        elif start:
            self._block(address)

    def _speak_tls(self, address: Address) -> None:
        plain = self._socket
        self._socket = authority.posing_as(address.host).wrap_socket(
            plain, server_side=True, do_handshake_on_connect=False
        )
        self._open_ones.add(self._socket)
        self._open_ones.discard(plain)
        try:
            self._socket.do_handshake()
        except ssl.SSLEOFError:
            return  # It has only hung up.
        except ssl.SSLError:
            self._block(address)  # It does not trust our authority.
        try:
            self._speak(f"https://{address}")
        except h11.RemoteProtocolError:
            if self._http.our_state is h11.IDLE:  # It speaks another protocol.
                self._block(address)

    def _block(self, address: Address) -> None:
        self._context().run(block, f"A connection to {address}", allow=str(address), is_stream=True)

    def _reply(self, answer: Answer) -> None:
        reason = _PHRASES.get(answer.status, "")
        self._write(h11.Response(status_code=answer.status, headers=answer.headers, reason=reason))
        for chunk in answer.chunks:
            if chunk:
                self._write(h11.Data(chunk))
        self._write(h11.EndOfMessage())

    def _next(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(self._socket.recv(tunnels.CHUNK_BYTES))
        return event

    def _write(self, event: h11.Event) -> None:
        if data := self._http.send(event):
            with judged():
                self._socket.sendall(data)
