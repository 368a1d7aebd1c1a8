"""The web viewer: pages that only read, rendered on the server."""
