"""What every evalfleet process shares."""
