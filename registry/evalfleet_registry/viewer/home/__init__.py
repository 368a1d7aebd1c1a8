"""The first page: what is broken and since when, each eval's trends, and the list of runs."""
