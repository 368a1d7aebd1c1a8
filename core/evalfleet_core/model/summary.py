"""An experiment's summary: its outcomes, scores and usage, as `analysis` derives them from its results."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from evalfleet_core.model.blocks import GuardSummary
from evalfleet_core.model.packages import PackagesUsed
from evalfleet_core.model.results import ProviderFigures
from evalfleet_core.model.scale import ScaleKeys


class Estimate(TypedDict):
    """A score's mean over cases, with its standard error and its 95% interval."""

    value: float | None
    stderr: float | None
    ci95: list[float] | None


class ScoreStats(Estimate, ScaleKeys):
    """A score's headline, and how it counted the trials. Each trial is in exactly one of the five counts."""

    scored: int
    failed: int
    skipped: int
    scorer_errors: int
    lost: int
    pass_at_k: dict[str, float]
    pass_hat_k: dict[str, float]


class ScoreMean(TypedDict):
    """A score's plain mean over the trials that have a value, which is how the Atlan protocol gives it."""

    mean: float | None
    count: int


class Percentiles(TypedDict):
    """The spread of one figure over the trials."""

    p50: float
    p90: float
    p99: float


class Spreads(TypedDict):
    """The percentiles of each figure of a trial. One that is unknown has none."""

    duration_s: Percentiles | None
    tokens: Percentiles | None
    cost_usd: Percentiles | None


class Totals(TypedDict):
    """The sums over some model calls. The cost is None unless all of it is known."""

    input_tokens: int
    output_tokens: int
    llm_calls: int
    cost_usd: float | None


class ModelTotals(Totals):
    """The sums over the calls to one model."""

    cached_tokens: int
    known_cost_usd: float
    percentiles: Spreads


class UsageTotals(Totals):
    """All that the agent, the scorers or one role used. The optional keys come with a named model."""

    tool_calls: int
    reused_calls: NotRequired[int]
    """How many of the calls were answered from another experiment's recording."""
    reused_cost_usd: NotRequired[float]
    """Their part of the cost, which was not paid again."""
    cached_tokens: NotRequired[int]
    known_cost_usd: NotRequired[float]
    models: NotRequired[dict[str, ModelTotals]]


class SupersededTotals(Totals):
    """What was spent by attempts whose results were discarded."""

    attempts: int


class UsageSummary(TypedDict):
    """The part of a summary that is about tokens, cost, latency and retries."""

    usage: UsageTotals
    percentiles: Spreads
    scorer_usage: NotRequired[UsageTotals]
    role_usage: NotRequired[dict[str, UsageTotals]]
    superseded_usage: NotRequired[SupersededTotals]
    retries: NotRequired[int]
    scorer_retries: NotRequired[int]
    provider: NotRequired[ProviderFigures]


class StoppedEarly(TypedDict):
    """Why `--stop-early` ended a run, and what that saved."""

    reason: Literal["regression", "ruled_out"]
    drop: float
    trials: int
    saved_trials: int
    saved_cost_usd: float | None
    """At the cost per trial of those that ran, if that is known."""


class TaskMetric(TypedDict):
    """One of the figures that an Inspect task reports of a score."""

    score: str
    reducer: str | None
    """What made one value of a sample's trials, if the task names it."""
    name: str
    value: float | None
    samples: int


class TaskMetrics(TypedDict, total=False):
    """An eval's own metrics, or why they could not be computed."""

    task_metrics: list[TaskMetric]
    task_metrics_error: str


class Summary(UsageSummary, TaskMetrics):
    """An experiment's figures. That of an outside harness also keeps any other keys that it reported."""

    outcomes: dict[str, int]
    errors: int
    """Trials with a failed outcome or a scorer error."""
    scores: dict[str, ScoreMean]
    stats: dict[str, ScoreStats]
    guard: NotRequired[GuardSummary]
    packages: NotRequired[list[PackagesUsed]]
    """The most used first."""
    stopped_early: NotRequired[StoppedEarly]
    cut_traces: NotRequired[int]
    """Trials whose trace lost spans from its middle."""
    failed_teardowns: NotRequired[int]
