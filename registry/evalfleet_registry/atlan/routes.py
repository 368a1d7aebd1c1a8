"""Adding the Atlan protocol's routes, which only `serve` and `evalfleet.Client` do."""

from functools import cache

from fastapi import FastAPI

from evalfleet_registry.atlan import (
    datasets,
    direct,
    experiments,
    openapi,
    otlp,
    records,
    results,
    scorers,
    sessions,
    stats,
    traces,
)


def mount(app: FastAPI) -> None:
    for area in (datasets, records, experiments, results, scorers, sessions, otlp, traces, stats, direct):
        app.include_router(area.router)
    app.openapi = cache(lambda: openapi.document(app))  # type: ignore[method-assign]
