"""Pacing requests, by a rate limit or by a provider's quota, and noticing outages, as functions over plain values.

A trial's child process runs them too, so they need only the standard library.
"""
