"""Adding the Atlan protocol's routes and the OpenAPI document, which only `serve` and `evalfleet.Client` do."""

from functools import cache
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from evalfleet_core.base.settings import DEFAULT_WORKSPACE
from evalfleet_registry.atlan import datasets, experiments, otlp, scorers, sessions, stats, traces
from evalfleet_registry.http.responses import Problem

_WORKSPACE = {
    "name": "X-Atlan-Workspace-Id",
    "in": "header",
    "schema": {"type": "string", "pattern": "^[!-~]{1,128}$", "default": DEFAULT_WORKSPACE},
}
_REFUSAL = {
    "description": "A refusal, or a store that is unavailable.",
    "content": {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
}


def mount(app: FastAPI) -> None:
    for area in (datasets, experiments, scorers, sessions, otlp, traces, stats):
        app.include_router(area.router)
    for router in (experiments.outside_router, datasets.records_router, experiments.results_router):
        app.include_router(router)
    app.openapi = cache(lambda: _openapi(app))  # type: ignore[method-assign]


def _openapi(app: FastAPI) -> dict[str, Any]:
    """Describe the API, with the key, the workspace and the refusals, which no single route declares."""
    described = get_openapi(title=app.title, version=app.version, routes=app.routes)
    components = described["components"]
    for unused in ("HTTPValidationError", "ValidationError"):
        del components["schemas"][unused]
    components["schemas"]["Problem"] = TypeAdapter(Problem).json_schema()
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    described["security"] = [{"key": []}]
    for path, operations in described["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = _REFUSAL
            if "/v1/" in path:
                operation.setdefault("parameters", []).append(_WORKSPACE)
            if path == "/healthz":
                operation["security"] = []
    return described
