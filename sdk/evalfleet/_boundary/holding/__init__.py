"""Keeping a provider's refusals and outages from the agent: its request is held, and sent again."""
