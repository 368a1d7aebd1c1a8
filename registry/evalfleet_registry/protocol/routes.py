"""Mounting the protocol. Only `serve` and `evalfleet.Client` do, since building its routes would slow every command."""

from functools import cache, partial
from importlib import import_module

from fastapi import FastAPI

AREAS = (
    "datasets",
    "records",
    "experiments",
    "results",
    "scorers",
    "sessions",
    "otlp",
    "traces",
    "stats",
    "direct",
)
"""The modules of this package that have a `router`."""


def mount(app: FastAPI) -> None:
    from evalfleet_registry.protocol.openapi import document

    for area in AREAS:
        app.include_router(import_module(f"{__package__}.{area}").router)
    app.openapi = cache(partial(document, app))  # type: ignore[method-assign]
