"""`--stop-early`: the order in which trials go out, and the looks that may end the run."""
