"""What an outside client stores."""
