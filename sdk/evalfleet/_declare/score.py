"""A scorer's verdict on one trial."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Score:
    """A value with its explanation: a bool, a number in [0, 1], or None to abstain.

    `name` defaults to the scorer's. Where a scorer returns a dict, the keys are the names.
    """

    value: float | None
    name: str | None = None
    comment: str | None = None
    metadata: Any = None
