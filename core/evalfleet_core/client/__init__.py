"""The client of the registry."""
