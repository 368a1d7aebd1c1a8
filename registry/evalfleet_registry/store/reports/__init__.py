"""Breakdowns and comparisons of stored results."""
