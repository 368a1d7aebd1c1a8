"""Secrets: what is one, which this process knows, and what is stored in their place."""
