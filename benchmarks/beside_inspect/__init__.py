"""What evalfleet and Inspect AI each do with one agent. See docs/reference/performance.md."""
