"""The request that finds a new run's baseline, and its answer."""

from typing import Annotated, Any

from annotated_types import MaxLen
from typing_extensions import TypedDict

from evalfleet_core.model.experiments import Plan, ScorerSpec
from evalfleet_core.model.scalars import Name

PREVIOUS = "previous"
MAX_SAMPLED_CASES = 5000
"""Past this many cases, evenly spaced ones stand for the rest when a baseline is chosen."""


class BaselineRequest(TypedDict):
    """A run that is about to start, and what its `--baseline` says."""

    reference: Name
    name: Name
    config: dict[str, Any]
    plan: Plan
    scorers: list[ScorerSpec]
    case_ids: Annotated[list[Name], MaxLen(MAX_SAMPLED_CASES)]
    dataset: Name | None
    """In place of `case_ids`, the dataset from which the plan's selection takes them."""


class Baseline(TypedDict):
    """The experiments that a run is to be held against."""

    experiment_id: str | None
    anchor: list[str]
    outdated: list[str]
    """The scorers that have another version in the baseline."""


def stride(case_count: int) -> int:
    """Return how far apart the cases are that stand for a run."""
    return max(1, -(-case_count // MAX_SAMPLED_CASES))
