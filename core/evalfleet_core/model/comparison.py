"""The comparison of two experiments, and of one case in both."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from evalfleet_core.model.breakdown import Errors
from evalfleet_core.model.results import CaseName, Result
from evalfleet_core.model.scalars import Status
from evalfleet_core.model.scale import ScaleKeys
from evalfleet_core.model.verdict import Gate, Threshold, VerdictResult

Role = Literal["baseline", "candidate"]
ROLES: tuple[Role, Role] = ("baseline", "candidate")

CaseKind = Literal["regressed", "improved", "missing", "added", "changed"]
"""A way in which a case can differ between two experiments."""
CaseHistory = Literal["newly_broken", "flaky"]
"""What earlier passing runs say of a regressed case."""
DivergenceKind = Literal["tool", "arguments", "missing", "extra", "result"]
"""`missing` and `extra` are said of the candidate. `result` means that all calls were the same."""


class ScoreDecision(ScaleKeys):
    """How one score moved over the paired cases, and whether that is a regression."""

    baseline: float | None
    candidate: float | None
    delta: float | None
    stderr: float | None
    ci95: list[float] | None
    p_value: float | None
    adjusted_p_value: float | None
    pairs: int
    improved: int
    regressed: int
    baseline_only: int  # cases in which only that side has a value
    candidate_only: int
    test: Literal["mcnemar", "paired_t", "sign"] | None
    rule: Literal["significance", "small_sample", "fresh_trials"] | None
    detectable_drop: float | None
    verdict: VerdictResult


class Drift(TypedDict):
    """How each score moved from the anchor's pooled trials."""

    anchor: list[str]
    scores: dict[str, ScoreDecision]


class Side(TypedDict):
    """One of the two experiments, in brief."""

    experiment_id: str
    name: str
    status: Status
    trials: int
    errors: int | None
    cost_usd: float | None
    cost_per_trial_usd: float | None
    latency_p50_s: float | None
    latency_p90_s: float | None


class Means(TypedDict):
    """A case's mean for one score, on each side."""

    baseline: float | None
    candidate: float | None


class ListedCase(CaseName):
    """A case that differs, with the scores that moved if it regressed or improved."""

    scores: NotRequired[dict[str, Means]]
    history: NotRequired[CaseHistory]


class CaseList(TypedDict):
    """How many cases differ in one way, and those that moved most."""

    count: int
    items: list[ListedCase]


class ComparedCases(TypedDict):
    """How many cases both sides have with the same content, and the cases of each `CaseKind`."""

    paired: int
    unsampled: NotRequired[int]
    """The baseline's cases that the candidate has too, and did not reach before it stopped early."""
    regressed: CaseList
    improved: CaseList
    missing: CaseList
    added: CaseList
    changed: CaseList


class MovedSlice(TypedDict):
    """How one score moved over the paired cases of one slice."""

    key: str
    value: str
    score: str
    pairs: int
    baseline: float
    candidate: float
    delta: float


class Difference(TypedDict):
    """A setting or a file that is not the same in both experiments."""

    kind: str
    """`eval`, `config`, `manifest`, `scorer`, `dataset`, `git`, `code` or `package`."""
    name: str
    change: Literal["added", "removed", "changed"]
    baseline: Any
    candidate: Any


class Comparison(TypedDict):
    """The verdict on two experiments, and the cases behind it. It has this shape even if one is unfinished."""

    verdict: VerdictResult
    scores: dict[str, ScoreDecision]
    drift: Drift | None
    reasons: list[str]
    failed: list[Gate]
    warnings: list[str]
    baseline: Side
    candidate: Side
    tolerance: float
    per_case: bool
    cases: ComparedCases
    slices: list[MovedSlice]
    errors: dict[Role, Errors]
    differences: list[Difference]


class GatedComparison(Comparison):
    """What `evalfleet compare --json` prints: a comparison with the thresholds that its verdict counts."""

    gates: list[Threshold]


class Divergence(TypedDict):
    """The tool call at which two trials part ways. `index` counts from 0."""

    index: int
    kind: DivergenceKind
    baseline: Any
    candidate: Any
    first_changed_result: int | None
    """The first call that both made alike and that was answered differently: often the cause."""


class CaseComparison(CaseName):
    """One case in two experiments: its means, a result from each side, and where their tool calls part."""

    scores: dict[str, Means]
    baseline: Result | None
    candidate: Result | None
    divergence: Divergence | None
