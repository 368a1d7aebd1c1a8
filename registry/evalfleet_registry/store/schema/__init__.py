"""The tables. A change here needs a migration, and a test compares the two.

Times are seconds since the epoch, on the database's clock.
"""

from evalfleet_registry.store.schema.base import metadata as metadata
from evalfleet_registry.store.schema.comparisons import comparisons as comparisons
from evalfleet_registry.store.schema.data import cases as cases
from evalfleet_registry.store.schema.evidence import experiments as experiments
from evalfleet_registry.store.schema.evidence import results as results
from evalfleet_registry.store.schema.evidence import scorer_versions as scorer_versions
from evalfleet_registry.store.schema.evidence import scorers as scorers
from evalfleet_registry.store.schema.evidence import snapshots as snapshots
from evalfleet_registry.store.schema.evidence import traces as traces
from evalfleet_registry.store.schema.fleet import backlog as backlog
from evalfleet_registry.store.schema.fleet import leases as leases
from evalfleet_registry.store.schema.fleet import load_failures as load_failures
from evalfleet_registry.store.schema.fleet import rate_limits as rate_limits
from evalfleet_registry.store.schema.fleet import uptime as uptime
from evalfleet_registry.store.schema.fleet import webhooks as webhooks
from evalfleet_registry.store.schema.fleet import workers as workers
