"""A month of nightly runs, made by the real commands, to look at the viewer with."""
