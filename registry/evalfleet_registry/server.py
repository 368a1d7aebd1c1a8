"""Serving the registry: as a process of its own, or on a thread of the one that needs it."""

import ipaddress
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from threading import Thread

import uvicorn

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_registry.api.app import create_app
from evalfleet_registry.http.auth import local_only
from evalfleet_registry.http.uvicorn_server import EmbeddedServer, config
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.db.migrate import hide_from_git, open_store
from evalfleet_registry.webhooks import sending

_KEYLESS = (
    "A registry with no key answers only at localhost, and to no other site's pages. "
    "Serve it with EVALFLEET_API_KEY."
)
_LOCAL_VIEW = (
    "`evalfleet view` answers only at localhost, and to no other site's pages. "
    "To share the viewer, use `evalfleet serve`."
)


def serve(settings: Settings, host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` gets the address once requests are accepted."""
    with importing():
        from evalfleet_registry.api import metrics
        from evalfleet_registry.atlan import routes
        from evalfleet_registry.viewer.app import beside, create_viewer

    with _listen(host, port) as listener:
        if not settings.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            raise InputError(
                f"Serving on {host} needs EVALFLEET_API_KEY, because whoever can submit an experiment "
                "runs code on the workers."
            )
        if settings.read_key and settings.api_key in (None, settings.read_key):
            raise InputError("EVALFLEET_READ_KEY needs an EVALFLEET_API_KEY that differs from it.")
        with _opened(settings) as database:
            app = create_app(database, settings.api_key, settings.read_key)
            app.include_router(metrics.router)
            routes.mount(app)
            keys = [key for key in (settings.api_key, settings.read_key) if key]
            both = beside(
                app, create_viewer(database, settings.workspace_id, keys, read_key=settings.read_key)
            )
            server = uvicorn.Server(config(both if keys else local_only(both, _KEYLESS)))
            listener.listen(2048)
            on_ready(_url(listener))
            server.run([listener])


def view(settings: Settings, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve the viewer alone, on loopback. `on_ready` gets an address that signs its user in."""
    with importing():
        from evalfleet_registry.viewer.app import create_viewer
        from evalfleet_registry.viewer.signin import LINK_PARAMETER

    key, url = secrets.token_hex(16), settings.store_url
    with _listen("127.0.0.1", port) as listener, closing(open_store(url, settings.lease_s)) as database:
        viewer = create_viewer(database, settings.workspace_id, [key], by_link=True)
        server = uvicorn.Server(config(local_only(viewer, _LOCAL_VIEW)))
        listener.listen(128)
        on_ready(f"{_url(listener)}/?{LINK_PARAMETER}={key}")
        server.run([listener])


@contextmanager
def embedded(settings: Settings, *, protocol: bool = False) -> Iterator[tuple[str, str]]:
    """Serve on a free loopback port. Yield the address and its random key. `protocol` adds the Atlan routes."""
    key = secrets.token_urlsafe(32)
    with _listen("127.0.0.1", 0) as listener, _opened(settings) as database:
        app = create_app(database, key)
        if protocol:
            from evalfleet_registry.atlan import routes

            routes.mount(app)
        server = EmbeddedServer(app)
        listener.listen(128)
        url = _url(listener)
        thread = Thread(target=server.run, args=([listener],), name="evalfleet-registry", daemon=True)
        thread.start()
        try:
            yield url, key
        finally:
            server.stopped.set_result(None)
            thread.join()


@contextmanager
def _opened(settings: Settings) -> Iterator[Database]:
    with closing(open_store(settings.store_url, settings.lease_s)) as database, sending(database, settings):
        hide_from_git(settings)
        yield database


def _listen(host: str, port: int) -> socket.socket:
    """Return a bound socket that does not accept connections yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
