"""Real processes for tests and benchmarks. Nothing here imports pytest; the fixtures are in `conftest.py`."""

from pathlib import Path

from tests.support.fleet import Fleet
from tests.support.links import Link
from tests.support.processes import EVALFLEET, Finished, Process, clean_env, wait_until
from tests.support.project import Project
from tests.support.services import (
    PgBouncer,
    Postgres,
    Redis,
    Sentinel,
    Serve,
    ServiceMissing,
    Worker,
    free_port,
)

CHECKOUT = Path(__file__).resolve().parents[2]
SHARED = CHECKOUT.parent / "shared"
REPLAYS = Path(__file__).resolve().parent / "replays"

__all__ = [
    "CHECKOUT",
    "EVALFLEET",
    "REPLAYS",
    "SHARED",
    "Finished",
    "Fleet",
    "Link",
    "PgBouncer",
    "Postgres",
    "Process",
    "Project",
    "Redis",
    "Sentinel",
    "Serve",
    "ServiceMissing",
    "Worker",
    "clean_env",
    "free_port",
    "wait_until",
]
