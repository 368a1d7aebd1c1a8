"""What fresh trials are run for, and what they find."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from evalfleet_core.model.results import CaseName
from evalfleet_core.model.scalars import Name

Side = Literal["baseline", "candidate", "mixture"]
"""Whose code and config run. A mixture is the baseline's, with some of the candidate's changes."""

Cause = Literal["code", "config", "outside", "noise", "unknown"]


class Fresh(TypedDict):
    """What marks an experiment as fresh trials: evidence about another experiment, and no run of its own."""

    of: Name
    side: Side
    sources: list[Name]
    """The experiments whose code and config it runs."""


class Spent(TypedDict):
    """The fresh trials behind a finding."""

    trials: int
    cost_usd: float
    experiments: list[str]


class FreshCase(CaseName):
    """A case that fell in one score, and its mean over the fresh trials on each side."""

    score: str
    baseline: float | None
    candidate: float | None
    trials: int
    """Of both sides together."""
    confirmed: bool


class Confirmation(Spent):
    """What became of the cases that fell, where they were too few for the test to decide."""

    result: Literal["regression", "pass", "unconfirmed", "skipped"]
    """`skipped` is for a run that fails its gates whatever fresh trials would show."""
    baseline: str
    tolerance: float
    scores: list[str]
    """Those that were in doubt."""
    reasons: dict[str, str]
    """By score, why it is a regression."""
    warnings: list[str]
    cases: list[FreshCase]


class Finding(TypedDict):
    """Why cases regressed."""

    cause: Cause
    items: list[str]
    """The guilty files and config keys."""
    files: list[str]
    keys: list[list[str]]
    """The same apart, each key as its path. Under `unknown`, they are the changes that are still suspected."""
    reason: str
    notes: list[str]
    ruled_out: list[str]
    cases: list[FreshCase]


class Explanation(Finding, Spent):
    """A finding as it is stored. `number` counts how often the experiment has been explained."""

    baseline: str
    candidate: str
    """The two whose code ran. A rescore's is its source's."""
    number: int


class Explaining(TypedDict):
    """How far an explanation has got: it is there, or these fresh trials are to be driven first."""

    most_trials: int
    cases: int
    changes: int
    waiting_for: list[str]
    explanation: NotRequired[Explanation]
