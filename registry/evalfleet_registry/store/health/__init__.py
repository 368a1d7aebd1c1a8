"""Which workers are fit to run an experiment, and which of their failures count."""
