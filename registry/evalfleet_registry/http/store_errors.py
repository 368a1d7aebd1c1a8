"""Answering a request that the store could not serve."""

from collections.abc import Callable

from fastapi import FastAPI, Request, Response

from evalfleet_registry.store.db.database import STORE_ERRORS, is_unstorable, outage_cause


def install(
    app: FastAPI, unstorable: Callable[[Request], Response], away: Callable[[Request, str], Response]
) -> None:
    """Handle the store's errors, which the API and the viewer each word in their own way. `away` gets the cause."""

    async def answer(request: Request, error: Exception) -> Response:
        if (cause := outage_cause(error)) is not None:
            return away(request, cause)
        if is_unstorable(error):
            return unstorable(request)
        raise error

    for kind in STORE_ERRORS:
        app.add_exception_handler(kind, answer)
