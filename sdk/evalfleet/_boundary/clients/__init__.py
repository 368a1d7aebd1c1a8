"""One adapter for each network library. Each has an `install`, which is called once that is imported."""
