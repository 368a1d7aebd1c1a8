"""What users' code calls while a trial runs."""
