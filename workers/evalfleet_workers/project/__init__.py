"""Code snapshots, and importing an eval from one."""
