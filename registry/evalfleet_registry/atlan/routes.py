"""Adding the Atlan protocol's routes, which only `serve` and `evalfleet.Client` do."""

from functools import cache

from fastapi import FastAPI

from evalfleet_registry.atlan import (
    datasets,
    experiments,
    openapi,
    otlp,
    outside,
    scorers,
    sessions,
    stats,
    traces,
)


def mount(app: FastAPI) -> None:
    for area in (datasets, experiments, scorers, sessions, otlp, traces, stats, outside):
        app.include_router(area.router)
    app.include_router(datasets.records_router)
    app.include_router(experiments.results_router)
    app.openapi = cache(lambda: openapi.document(app))  # type: ignore[method-assign]
