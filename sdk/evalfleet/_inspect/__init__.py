"""Running an Inspect AI task as an eval. Only `declaring` and `settings` may be imported without Inspect."""
