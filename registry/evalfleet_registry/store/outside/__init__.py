"""The experiments, results and sessions that an outside harness stores."""
