"""Claims, heartbeats and commits."""
