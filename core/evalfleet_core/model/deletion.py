"""What deleting an experiment would do."""

from typing import TypedDict


class Deletion(TypedDict):
    """What goes with an experiment, and the ids of the others that have to do with it, oldest first."""

    experiment_id: str
    name: str
    results: int
    traces: int
    baseline_of: list[str]
    anchor_of: list[str]
    """Those whose verdicts measured drift from it, and had another baseline."""
    source_of: list[str]
    """Its retries and rescores, which keep their own copies of its results."""
    is_last_baseline: bool
    """Whether it is the only run of its eval that `previous` could be."""
