"""Which trials run when: dispatch, leases and an experiment's life."""
