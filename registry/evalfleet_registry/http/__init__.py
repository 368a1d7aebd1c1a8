"""What every HTTP route shares: keys, limits and errors."""
