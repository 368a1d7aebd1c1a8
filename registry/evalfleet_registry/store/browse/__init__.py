"""Choosing and searching results for the viewer."""
