"""Recording a trial's spans and metering its model calls."""
