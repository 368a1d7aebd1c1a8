"""Errors, values, ids and settings."""
