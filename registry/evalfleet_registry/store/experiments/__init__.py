"""Experiments, with their cases, scorers and results."""
