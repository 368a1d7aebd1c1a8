"""The sentences that both the command and the viewer show."""
