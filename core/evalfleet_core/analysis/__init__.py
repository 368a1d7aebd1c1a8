"""Summaries, slices and causes, as pure functions of results."""
