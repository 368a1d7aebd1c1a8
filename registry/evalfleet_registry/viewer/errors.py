"""The one boundary at which the viewer's errors become pages."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from evalfleet_core.base.errors import InputError
from evalfleet_registry.http import store_errors
from evalfleet_registry.refusals import Refusal
from evalfleet_registry.viewer.pages import render

_UNUSABLE = "A name, id or number in this address is one that the store cannot hold."


def error_page(request: Request, status: int, detail: str) -> Response:
    title = HTTPStatus(status).phrase.capitalize()
    return render(request, "error.html", status_code=status, title=title, detail=detail)


def install(app: FastAPI) -> None:
    @app.exception_handler(Refusal)
    async def refused(request: Request, error: Refusal) -> Response:
        return error_page(request, 400 if error.status == 422 else error.status, str(error))

    @app.exception_handler(InputError)
    async def unanswerable(request: Request, error: InputError) -> Response:
        return error_page(request, 400, str(error))

    @app.exception_handler(HTTPException)
    async def unroutable(request: Request, error: HTTPException) -> Response:
        details = {404: "There is no page at this address.", 405: "The viewer only reads."}
        response = error_page(request, error.status_code, details.get(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return error_page(request, 400, f"The address's `{first['loc'][1]}` is not valid. {first['msg']}.")

    store_errors.install(
        app,
        unstorable=lambda request: error_page(request, 400, _UNUSABLE),
        away=lambda request, cause: error_page(request, 503, f"The store is unavailable: {cause}"),
    )

    @app.exception_handler(Exception)
    async def broken(request: Request, _: Exception) -> Response:
        return error_page(request, 500, "This page could not be made. The server's log has the cause.")
