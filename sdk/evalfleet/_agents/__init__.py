"""Adapters that make a task of an agent."""
