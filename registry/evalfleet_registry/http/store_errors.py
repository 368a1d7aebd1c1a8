"""Which errors mean a value that the store cannot take, and which a store that is away."""

from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from sqlalchemy import exc as sql


def install(
    app: FastAPI, unstorable: Callable[[Request], Response], away: Callable[[Request, str], Response]
) -> None:
    """The API and the viewer each answer in their own form. `away` is given the cause."""

    @app.exception_handler(sql.DataError)
    @app.exception_handler(OverflowError)
    @app.exception_handler(UnicodeEncodeError)
    async def bad_value(request: Request, _: Exception) -> Response:
        return unstorable(request)

    @app.exception_handler(sql.StatementError)
    async def unbindable(request: Request, error: sql.StatementError) -> Response:
        if isinstance(error.orig, ValueError | OverflowError):
            return unstorable(request)
        raise error

    @app.exception_handler(sql.OperationalError)
    @app.exception_handler(sql.InterfaceError)
    @app.exception_handler(sql.InternalError)
    @app.exception_handler(sql.TimeoutError)
    async def unavailable(request: Request, error: Exception) -> Response:
        return away(request, str(getattr(error, "orig", error)).partition("\n")[0])
