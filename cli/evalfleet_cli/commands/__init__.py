"""One module per group of commands. Each imports what is heavy only once a command runs."""
