"""Cost, slot use and scale, beside Inspect AI and pydantic-evals. See docs/reference/performance.md."""
