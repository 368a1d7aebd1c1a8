"""The system's Chromium, and a store's pages served from this process."""

import shutil
import threading
from contextlib import closing, contextmanager

from evalfleet_core.base.settings import DEFAULT_WORKSPACE
from evalfleet_registry import server
from evalfleet_registry.http.uvicorn_server import EmbeddedServer
from evalfleet_registry.store.db.migrate import open_store
from evalfleet_registry.viewer.app import create_viewer
from tests.support.services import HOST, _program

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}, EXCLUDE localhost",
]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright  # Heavy, and `viewing` has no need of it.

    # The shell is the same engine without a window's parts, which are most of what a short test costs.
    program = shutil.which("chromium-headless-shell") or _program("chromium")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program, args=_OFFLINE)) as browser,
    ):
        yield browser


@contextmanager
def viewing(store):
    """The address of the pages of a database URL or a SQLite file, with no key. It saves starting a process."""
    url = store if "://" in str(store) else f"sqlite:///{store}"
    with server._listen(HOST, 0) as listener, closing(open_store(url)) as database:
        serving = EmbeddedServer(create_viewer(database, DEFAULT_WORKSPACE))
        listener.listen()
        address = server._url(listener)
        thread = threading.Thread(target=serving.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield address
        finally:
            serving.stopped.set_result(None)
            thread.join()
