"""An experiment's breakdown: where its errors, flaky cases and low scores lie."""

from typing import TypedDict

from evalfleet_core.model.results import CaseName
from evalfleet_core.model.summary import Estimate


class ErrorGroup(TypedDict):
    """The errors that share one cause, with the first of them as `error`."""

    cause: str
    kind: str
    """An outcome, or `scorer_error`."""
    scorer: str | None
    error: str
    trials: int
    examples: list[CaseName]


class Errors(TypedDict):
    """The largest groups of errors, and how many errors are in none of them."""

    groups: list[ErrorGroup]
    others: int


class Passes(TypedDict):
    """How many of a case's counted trials passed one score."""

    passed: int
    trials: int


class FlakyCase(CaseName):
    """A case with the scores that some of its trials passed and others did not."""

    scores: dict[str, Passes]


class Flaky(TypedDict):
    """How many cases are flaky, and the first of them."""

    count: int
    by_score: dict[str, int]
    cases: list[FlakyCase]


class Bin(TypedDict):
    """A histogram's count of the trials in [low, high)."""

    low: float
    high: float
    count: int


class SliceScore(Estimate):
    """A score's estimate over those cases of a slice that have a value."""

    cases: int


class Slice(TypedDict):
    """The scores of the cases that share one value of a key."""

    value: str
    cases: int
    scores: dict[str, SliceScore]


class Breakdown(TypedDict):
    """An experiment's error groups, flaky cases, histograms and slices."""

    errors: Errors
    flaky: Flaky
    histograms: dict[str, list[Bin]]
    """Of `duration_s` and of `cost_usd`."""
    slices: dict[str, list[Slice]]
    unsliced: dict[str, str]
    """By key, why some or all of its slices are missing."""
