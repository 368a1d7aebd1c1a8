"""The registry: the one place that holds state, behind an HTTP API."""
