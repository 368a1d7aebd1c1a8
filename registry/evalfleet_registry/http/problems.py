"""The one boundary at which errors become HTTP answers."""

import logging
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from evalfleet_registry.http import store_errors
from evalfleet_registry.http.responses import problem
from evalfleet_registry.refusals import Invalid, Refusal

log = logging.getLogger(__name__)


def install(app: FastAPI) -> None:
    @app.exception_handler(Refusal)
    async def refused(_: Request, error: Refusal) -> Response:
        return problem(error.status, error.code, str(error))

    @app.exception_handler(HTTPException)
    async def unroutable(_: Request, error: HTTPException) -> Response:
        response = problem(error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        detail = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        if first["type"] == "json_invalid":
            return problem(400, "invalid_json", detail)
        path = request.scope["path"]
        if first["loc"][0] == "query" and path.startswith(("/eval/", "/agent/")):
            return problem(400, "invalid_request" if "/traces" in path else "invalid_query", detail)
        return problem(422, "validation_failed", detail)

    def unstorable(_: Request) -> Response:
        return problem(422, Invalid.code, "A name, id or number in the request is one that cannot be stored.")

    def away(_: Request, cause: str) -> Response:
        log.warning("The store is unavailable: %s", cause)
        return problem(503, "service_overloaded", f"The registry's store is unavailable: {cause}")

    store_errors.install(app, unstorable, away)
