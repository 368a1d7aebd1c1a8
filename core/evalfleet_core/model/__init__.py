"""What the registry's `/fleet/v1` routes take and give.

These are plain dicts to every client; the registry validates them at its HTTP edge.
"""
