"""The registry's ASGI application."""

from typing import Any

from fastapi import FastAPI, Response

from evalfleet_core.base.version import __version__
from evalfleet_registry.api import (
    cases,
    datasets,
    deleting,
    reading,
    reports,
    scheduling,
    snapshots,
    suites,
    uploads,
)
from evalfleet_registry.http.auth import keys_only
from evalfleet_registry.http.body_limits import BodyLimits
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.http.responses import answer_errors, json_response
from evalfleet_registry.store.db.database import Database, now

NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
"""Under Eval.run() the registry shares a process with the agent, and must stay out of its telemetry."""


def create_app(database: Database, api_key: str | None, read_key: str | None = None) -> FastAPI:
    app = FastAPI(
        title="evalfleet registry",
        version=__version__,
        # Both documentation pages load scripts from another host.
        docs_url=None,
        redoc_url=None,
        telemetry=NO_TELEMETRY,
    )
    app.state.database = database
    app.state.activity = scheduling.Activity()
    answer_errors(app)
    # FastAPI finishes building a router when a request first gets as far as it, so the most used come first.
    for area in (reading, scheduling, snapshots, suites, reports, datasets, cases, uploads, deleting):
        app.include_router(area.router)
    app.add_api_route("/healthz", healthz, methods=["GET"])
    # Inside the key's check, so that no stranger's body is read.
    app.add_middleware(BodyLimits)
    if api_key:
        app.add_middleware(keys_only, api_key=api_key, read_key=read_key)
    return app


def healthz(store: Store) -> Response:
    """Answer 200 while the registry can reach its store."""
    with store.read() as conn:
        now(conn)
    return json_response({"status": "ok"})
