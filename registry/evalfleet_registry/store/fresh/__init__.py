"""Fresh trials: hidden experiments that run a few cases of another again, to confirm or explain its verdict."""
