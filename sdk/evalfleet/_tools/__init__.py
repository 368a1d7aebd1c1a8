"""Marking tools, and stubbing them."""
