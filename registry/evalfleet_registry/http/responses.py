"""JSON answers, and the one boundary at which errors become problem documents."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from evalfleet_core.base.values import to_json
from evalfleet_registry.http import store_errors
from evalfleet_registry.refusals import Invalid, Refusal

log = logging.getLogger(__name__)


class Problem(TypedDict):
    """The body of a refusal."""

    status: int
    code: str
    title: str
    detail: str


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Answer in ASCII JSON, because stored text may hold lone surrogates, which UTF-8 cannot."""
    return Response(to_json(value), status, headers, "application/json")


def problem_body(status: int, code: str, detail: str) -> Problem:
    return {"status": status, "code": code, "title": HTTPStatus(status).phrase, "detail": detail}


def problem(status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(problem_body(status, code, detail)), status, headers, "application/problem+json")


def answer_errors(app: FastAPI) -> None:
    @app.exception_handler(Refusal)
    async def refused(_: Request, error: Refusal) -> Response:
        return problem(error.status, error.code, str(error))

    @app.exception_handler(HTTPException)
    async def unroutable(_: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        return problem(error.status_code, code, error.detail, error.headers)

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
