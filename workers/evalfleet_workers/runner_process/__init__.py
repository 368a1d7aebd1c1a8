"""The child's side of a runner."""
