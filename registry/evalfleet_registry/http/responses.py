"""JSON answers, and the one boundary at which errors become problem documents."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict

from evalfleet_core.base.values import to_json
from evalfleet_registry.http import store_errors
from evalfleet_registry.refusals import Invalid, Refusal

log = logging.getLogger(__name__)

_PROBLEM, _JSON, _PROTOBUF = "application/problem+json", "application/json", "application/x-protobuf"
_RPC_CODES = {401: 16, 403: 7, 404: 5, 405: 12, 413: 8, 500: 13, 503: 14, 507: 8}
"""gRPC's, by HTTP status. Any other is 3, an invalid argument."""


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
    return _Refused(problem_body(status, code, detail), headers)


class _Refused(Response):
    """A problem document. To an OTLP exporter it is the `google.rpc.Status` that its protocol requires."""

    def __init__(self, document: Problem, headers: Mapping[str, str] | None) -> None:
        super().__init__(to_json(document), document["status"], headers, _PROBLEM)
        self._detail, self._extra_headers = document["detail"], headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = Headers(scope=scope)
        if not scope["path"].startswith("/otel/") or _PROBLEM in asked.get("accept", ""):
            return await super().__call__(scope, receive, send)
        from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

        message = self._detail.encode(errors="backslashreplace").decode()
        status = Status(code=_RPC_CODES.get(self.status_code, 3), message=message)
        if asked.get("content-type", "").lower().startswith(_JSON):
            answer = json_response(
                {"code": status.code, "message": message}, self.status_code, self._extra_headers
            )
        else:
            answer = Response(status.SerializeToString(), self.status_code, self._extra_headers, _PROTOBUF)
        return await answer(scope, receive, send)


def store_away(cause: str) -> Response:
    log.warning("The store is unavailable: %s", cause)
    return problem(503, "service_overloaded", f"The registry's store is unavailable: {cause}")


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

    store_errors.install(app, unstorable, lambda _, cause: store_away(cause))

    @app.exception_handler(Exception)
    async def faulted(_: Request, error: Exception) -> Response:
        """Answer so that a client can tell the registry's own fault from a proxy's. The error is then logged."""
        response = problem(
            500, "internal_error", f"The registry failed with {type(error).__name__}. See its log."
        )
        # Uvicorn closes the connection after that, which would lose a request that the client had sent on it.
        response.headers["Connection"] = "close"
        return response
