"""The types that an eval is declared with, and their checks."""
