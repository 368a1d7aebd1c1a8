"""The registry's own HTTP API."""
