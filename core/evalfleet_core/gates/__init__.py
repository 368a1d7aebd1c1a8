"""The verdict and its statistics, as pure functions."""
