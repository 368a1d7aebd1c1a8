"""Mounting the protocol, which only `serve` and `evalfleet.Client` do."""

from functools import cache
from typing import Any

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
    @cache
    def openapi() -> dict[str, Any]:
        from evalfleet_registry.atlan.openapi import document

        app.state.areas.load_all()
        return document(app)

    app.state.areas.add(__package__, AREAS)
    app.openapi = openapi  # type: ignore[method-assign]
