"""The OpenAPI document, with the key, the workspace and the refusals, which no single route declares."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from evalfleet_core.base.settings import DEFAULT_WORKSPACE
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


def document(app: FastAPI) -> dict[str, Any]:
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
