"""The tables. A change here needs a migration, and a test compares the two.

Times are seconds since the epoch, on the database's clock.
"""

from evalfleet_registry.store.schema.base import metadata
from evalfleet_registry.store.schema.comparisons import comparisons
from evalfleet_registry.store.schema.data import cases
from evalfleet_registry.store.schema.evidence import (
    experiments,
    results,
    scorer_versions,
    scorers,
    snapshots,
    traces,
)
from evalfleet_registry.store.schema.fleet import (
    backlog,
    leases,
    load_failures,
    rate_limits,
    uptime,
    webhooks,
    workers,
)

__all__ = [
    "backlog",
    "cases",
    "comparisons",
    "experiments",
    "leases",
    "load_failures",
    "metadata",
    "rate_limits",
    "results",
    "scorer_versions",
    "scorers",
    "snapshots",
    "traces",
    "uptime",
    "webhooks",
    "workers",
]
