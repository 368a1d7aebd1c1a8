"""The direct lifecycle, for a harness of the user's own. Importing it loads no HTTP or tracing library."""

from evalfleet._direct.client import Client, start_experiment
from evalfleet._direct.run import Run

__all__ = ["Client", "Run", "start_experiment"]
