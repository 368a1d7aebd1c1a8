"""JSON answers and problem documents."""

from http import HTTPStatus
from typing import Any

from starlette.responses import Response
from typing_extensions import TypedDict

from evalfleet_core.base.values import to_json


class Problem(TypedDict):
    """The body of a refusal."""

    status: int
    code: str
    title: str
    detail: str


def json_response(value: Any, status: int = 200) -> Response:
    """Answer in ASCII JSON, because stored text may hold lone surrogates, which UTF-8 cannot."""
    return Response(to_json(value), status, media_type="application/json")


def problem_body(status: int, code: str, detail: str) -> Problem:
    return {"status": status, "code": code, "title": HTTPStatus(status).phrase, "detail": detail}


def problem(status: int, code: str, detail: str) -> Response:
    return Response(
        to_json(problem_body(status, code, detail)), status, media_type="application/problem+json"
    )
