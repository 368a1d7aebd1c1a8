"""The client for an outside harness, and for reading experiments. Importing it loads no heavy library."""
