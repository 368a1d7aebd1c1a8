"""The dispatch loop, and the processes that run it."""
