"""Routes that are built when first asked for. Building them all would cost a command more than its own work."""

from collections import deque
from collections.abc import Iterable
from importlib import import_module

from fastapi import FastAPI
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from evalfleet_core.base.startup import importing


class Areas:
    """Modules that have a `router`. They join the application in order, until one has a request's route."""

    def __init__(self, app: FastAPI) -> None:
        self._routes = app.router.routes
        self._waiting: deque[str] = deque()

    def add(self, package: str, names: Iterable[str]) -> None:
        self._waiting.extend(f"{package}.{name}" for name in names)

    def load_all(self) -> None:
        while self._waiting:
            self._load_next()

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def loaded(scope: Scope, receive: Receive, send: Send) -> None:
            while self._waiting and not any(route.matches(scope)[0] is Match.FULL for route in self._routes):
                self._load_next()
            await app(scope, receive, send)

        return loaded

    def _load_next(self) -> None:
        with importing():
            # `include_router` would build each route a second time.
            self._routes.extend(import_module(self._waiting[0]).router.routes)
        self._waiting.popleft()
