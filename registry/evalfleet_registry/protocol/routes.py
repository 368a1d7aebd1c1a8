"""Mounting the protocol. Only `evalfleet serve` does, since building its routes would slow every command."""

from importlib import import_module

from fastapi import FastAPI

AREAS: tuple[str, ...] = ()
"""The modules of this package that have a `router`."""


def mount(app: FastAPI) -> None:
    for area in AREAS:
        app.include_router(import_module(f"{__package__}.{area}").router)
