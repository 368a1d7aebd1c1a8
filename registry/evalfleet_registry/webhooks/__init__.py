"""Announcing an experiment's end."""
