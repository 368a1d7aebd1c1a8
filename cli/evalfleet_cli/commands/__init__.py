"""The commands, a module for each group. Each imports what is heavy only once a command runs."""
