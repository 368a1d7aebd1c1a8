"""Suites: groups of experiments that start, run and end as one."""
