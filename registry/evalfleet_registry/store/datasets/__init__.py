"""Datasets and their versioned records."""
