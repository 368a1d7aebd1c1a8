"""Running one stored trial again in the foreground, against its recording."""
