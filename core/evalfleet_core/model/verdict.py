"""The verdict on a completed experiment."""

from typing import Literal, NotRequired, TypedDict

from evalfleet_core.fresh.model import Confirmation

VerdictResult = Literal["pass", "regression", "error"]

Gate = Literal["errors", "unknown_score", "cases", "coverage", "scores", "step", "drift", "limit"]
"""What can fail. The first five make the result `error`, and the rest `regression`.

`cases`: too many of the baseline's are gone or changed. `coverage`: the baseline has too few of the candidate's.
`scores`: one cannot be compared. `step` is against the baseline, and `drift` against the anchor.
"""


class Threshold(TypedDict):
    """A gate's bound on one figure, and whether the figure met it. An unknown value meets none."""

    gate: Literal["min_score", "max_score", "max_total_cost_usd", "max_p90_latency_s"]
    score: str | None
    limit: float
    value: float | None
    passed: bool


class Verdict(TypedDict):
    """Whether an experiment met every gate, and if not, why."""

    result: VerdictResult
    reasons: list[str]
    """Empty if it passed."""
    baseline: str | None
    compared_cases: int
    failed: list[Gate]
    warnings: list[str]
    gates: list[Threshold]
    of_sample: NotRequired[bool]
    """Present where the run stopped early."""
    confirmation: NotRequired[Confirmation]
    """Where cases fell, and were too few for the test to decide."""
    first_try: NotRequired[dict[str, float | None]]
    """Where a retry gave the agent's own failures a second chance: each score's value before that."""
