"""How a body travels in parts, past a proxy that finds it too large."""

UPLOAD_HEADER = "X-Evalfleet-Upload"
"""`ID/BYTES`, on a request with no body of its own, once the parts have been put under that id."""
MAX_PART_BYTES = 4 << 20
