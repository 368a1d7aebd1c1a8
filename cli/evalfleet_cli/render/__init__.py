"""Plain data as lines of text. Whatever a user or an agent wrote passes through `safe`."""
