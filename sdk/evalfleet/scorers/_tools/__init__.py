"""Scorers of the tools that the agent called."""
