"""Collecting a trial's spans, and metering and recording its model calls."""
