"""The bounded numbers, names and choices that the other forms are made of."""

from typing import Annotated, Literal

from annotated_types import Interval, MaxLen

Count = Annotated[int, Interval(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Interval(ge=1, le=2**31 - 1)]
Name = Annotated[str, MaxLen(500)]
Amount = Annotated[float, Interval(ge=0, le=1e15)]

Outcome = Literal["ok", "error", "blocked", "timeout", "over_budget", "crashed", "lost"]
Status = Literal["running", "completed", "failed"]
SubjectKind = Literal["agent", "harness", "skill"]
Driver = Literal["fleet", "embedded", "caller", "outside"]
