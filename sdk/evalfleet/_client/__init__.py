"""The direct lifecycle, for a harness of the user's own. Importing it loads no HTTP or tracing library."""

from evalfleet._client.client import Client, start_experiment
from evalfleet._client.run import Run

__all__ = ["Client", "Run", "start_experiment"]
