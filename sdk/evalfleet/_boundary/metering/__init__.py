"""Counting model calls as they pass the boundary.

`calls` follows one call from its request to the end of its reply, and tells the trial's meter, which prices it
and makes its span. All of this needs only the standard library, since it runs in child processes too.
"""
