"""Runners: the child processes that run users' code, so that nothing it does can stop the worker."""
