"""The viewer's ASGI application. It stands apart from the API, so that its cookie opens nothing there."""

import re
from collections.abc import Sequence
from pathlib import Path

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalfleet_registry.api.app import NO_TELEMETRY, healthz
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.viewer import datasets, fleet, pages
from evalfleet_registry.viewer.comparison import page as comparison
from evalfleet_registry.viewer.comparison import trials
from evalfleet_registry.viewer.experiment import page as experiment
from evalfleet_registry.viewer.home import page as home
from evalfleet_registry.viewer.signin import SignIn
from evalfleet_registry.viewer.suite import page as suite
from evalfleet_registry.viewer.trial import page as trial

_PAGES = re.compile(r"/(fleet/?|sign-out|(experiments|suites|compare|datasets|static)(/.*)?)?", re.DOTALL)
_HEADERS = {
    b"content-security-policy": b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    b"connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    b"cross-origin-opener-policy": b"same-origin",
    b"cross-origin-resource-policy": b"same-origin",
    # Under no-referrer a browser would withhold the origin of our own forms.
    b"referrer-policy": b"same-origin",
    b"x-content-type-options": b"nosniff",
    b"x-frame-options": b"DENY",
}


def create_viewer(
    database: Database,
    workspace_id: str,
    keys: Sequence[str] = (),
    *,
    read_key: str | None = None,
    by_link: bool = False,
) -> ASGIApp:
    """Build the viewer. Addresses that name no workspace get `workspace_id`. With `keys`, readers sign in.

    `read_key` is the one of them that may not read code.
    """
    app = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)
    app.state.database = database
    app.state.workspace_id = workspace_id
    pages.show_errors(app)
    for area in (home, fleet, suite, experiment, trial, comparison, trials, datasets):
        app.include_router(area.router)
    app.add_api_route("/healthz", healthz)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    if keys:
        app.add_middleware(SignIn, keys=keys, read_key=read_key, by_link=by_link)
    return _with_headers(app)


def beside(api: ASGIApp, viewer: ASGIApp) -> ASGIApp:
    """Serve the viewer at its pages' paths, and the API at every other."""

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        await (viewer if _PAGES.fullmatch(scope["path"]) else api)(scope, receive, send)

    return route


def _with_headers(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        caching = b"no-cache" if scope["path"].startswith("/static/") else b"no-store"

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS.items(), (b"cache-control", caching)]
            await send(message)

        await app(scope, receive, sending)

    return guarded
