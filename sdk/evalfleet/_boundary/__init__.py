"""The boundary, which everything that leaves a trial passes.

A client's adapter hands each HTTP request to `path`, which decides by the `rules` and the eval's `policy`.
`connections` is the net beneath the adapters, and `children` takes all of it into child processes.
"""
