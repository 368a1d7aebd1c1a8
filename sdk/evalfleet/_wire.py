"""What the registry's `/fleet/v1` routes take and give.

These are plain dicts to every client; the registry validates them at its HTTP edge.
"""

from typing import Annotated, Any, Literal, NotRequired

from annotated_types import Ge, Interval, MaxLen
from typing_extensions import TypedDict

WIRE_VERSION = 1
"""Raised only when a worker of one release can no longer work with a registry of another."""

LEASE_S = 10.0
HEARTBEAT_S = 2.0
MAX_ATTEMPTS = 5
DEFAULT_SLOTS = 16
FLEET_DRIVER_ID = "fleet"
"""Shared by every orchestrator, since any number of them may drive an experiment on the standing fleet."""
ORCHESTRATOR_PREFIX = "orchestrator:"
"""An orchestrator makes itself known by heartbeats without slots, under an id that starts with this."""

Count = Annotated[int, Interval(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Interval(ge=1, le=2**31 - 1)]
Name = Annotated[str, MaxLen(500)]
Amount = Annotated[float, Interval(ge=0, le=1e15)]

Outcome = Literal["ok", "error", "blocked", "timeout", "over_budget", "crashed", "lost"]
Status = Literal["running", "completed", "failed"]
Driver = Literal["fleet", "embedded", "caller", "outside"]


# Cases and results


class CaseBody(TypedDict):
    input: Any
    expected: Any
    metadata: dict[str, Any]
    tags: list[str]


class ToolCall(TypedDict):
    name: str
    args: dict[str, Any]
    result: Any
    error: str | None
    stubbed: bool


class ModelUsage(TypedDict):
    llm_calls: Count
    input_tokens: Count
    output_tokens: Count
    cached_tokens: Count
    duration_s: Amount
    cost_usd: Amount | None
    """None if any call's cost is unknown."""
    known_cost_usd: Amount


class Usage(TypedDict):
    input_tokens: Count
    output_tokens: Count
    llm_calls: Count
    tool_calls: Count
    cost_usd: Amount | None
    models: NotRequired[dict[str, ModelUsage]]


class Marks(TypedDict):
    """The small part of a result, from which every summary is derived."""

    outcome: Outcome
    scores: dict[str, Annotated[float, Interval(ge=0, le=1)] | None]
    """By score name. None is an abstention."""
    scorer_errors: dict[str, str]
    """By scorer name, or by score name where a scorer gave several and only that one was unusable."""
    duration_s: Annotated[float, Interval(ge=0, le=1e9)]
    usage: Usage
    error: str | None
    """One short statement, such as `ValueError: no such order`."""
    scorer_usage: NotRequired[Usage]
    retries: NotRequired[Count]
    """How often the agent was called again after a provider's transient error."""
    scorer_retries: NotRequired[Count]


class ScoreDetail(TypedDict):
    scorer: str
    scorer_version: int
    comment: NotRequired[str]
    metadata: NotRequired[Any]


class Evidence(TypedDict):
    """The large part of a result, which the registry stores without reading it."""

    output: Any
    tool_calls: list[ToolCall]
    traceback: str | None
    score_details: dict[str, ScoreDetail]
    truncated: list[str]
    """Which of `output` and `tool_calls` were too large to store whole."""
    converted: NotRequired[list[str]]
    """Which of them were changed by storing, as an object is when it becomes JSON or a secret is redacted."""
    printed: str
    dropped_spans: int


class Result(CaseBody, Marks, Evidence):
    """One line of `evalfleet export`."""

    case_id: str
    case_alias: NotRequired[str]
    """For a dataset's record, the id it had in the pushed file."""
    trial: int
    attempts: int
    trace_id: str | None
    dataset_record_id: str | None


class Span(TypedDict):
    span_id: str
    parent_span_id: str | None
    name: str
    start_ns: int
    end_ns: int
    status: Literal["ok", "error", "unset"]
    attributes: dict[str, Any]
    kind: NotRequired[str]
    """OpenTelemetry's, such as `client`, where it is not `internal`."""
    status_message: NotRequired[str]
    events: NotRequired[list[dict[str, Any]]]
    links: NotRequired[list[dict[str, str]]]


class Trace(TypedDict):
    trace_id: str
    spans: list[Span]


# Experiments


class ScorerSpec(TypedDict):
    name: Name
    digest: str
    """Of the scorer's code and parameters: a new digest makes a new version."""
    source_digest: str
    """Of its source text alone, which must be the same on every worker."""


class PinnedScorer(ScorerSpec):
    scorer_id: str
    version: int


class Code(TypedDict):
    digest: str
    eval_file: str
    """Relative to the snapshot's root."""
    eval_name: str
    left_out: list[str]
    """Some of the project's files that the snapshot lacks, so that an error can say so."""


class Git(TypedDict):
    commit: str | None
    branch: str | None
    dirty: bool
    """Whether any file differed from the commit, or was neither tracked nor ignored."""


class Selection(TypedDict, total=False):
    """`run`'s flags of these names."""

    tags: list[str]
    case_ids: list[str]
    sample: Positive
    seed: int
    limit: Positive


class PinnedDataset(TypedDict):
    dataset_id: str
    name: str
    revision: int


class Gates(TypedDict, total=False):
    """What the experiment must meet for its command to exit 0, beside `max_errors`."""

    baseline: Name | None
    """None where `previous` was asked for and there was none."""
    tolerance: Amount
    per_case: bool
    min_scores: dict[str, float]
    max_total_cost_usd: Amount
    max_p90_latency_s: Amount


class Source(TypedDict):
    """The experiment whose results a retry or a rescore starts from."""

    experiment_id: Name
    command: Literal["retry", "rescore"]
    calls_agent: bool
    as_stored: bool


class Plan(TypedDict):
    """What an experiment pins at its start, beside its cases, config and scorers."""

    trials: Positive
    verify_timeout_s: Annotated[float, Ge(0)]
    cases_digest: str
    code: Code | None
    """None under `Eval.run()`, whose code lives in the calling process."""
    max_errors: NotRequired[str]
    """The `--max-errors` given at the start, which `resume` applies too."""
    early_abort: NotRequired[bool]
    git: NotRequired[Git | None]
    selection: NotRequired[Selection]
    dataset: NotRequired[PinnedDataset]
    gates: NotRequired[Gates]
    source: NotRequired[Source]


class NewExperiment(TypedDict):
    experiment_id: Annotated[str, MaxLen(64)]
    """Chosen by the client, so that the request can be repeated."""
    name: Name
    config: dict[str, Any]
    plan: Plan
    scorers: list[ScorerSpec]
    subject_kind: NotRequired[Literal["agent", "harness", "skill"] | None]
    subject_id: NotRequired[Name | None]
    driver: Literal["fleet", "embedded", "caller"]
    driver_id: Name
    concurrency: Positive | None
    max_cost_usd: NotRequired[Amount | None]


class CaseBatch(TypedDict):
    start: Count
    cases: list[tuple[Name, str]]
    """Each case's id, and its `CaseBody` as JSON text."""


class Progress(TypedDict):
    done: int
    total: int


class Failure(TypedDict):
    reason: str
    case_ids: list[str]


class Tally(TypedDict):
    """Running figures, kept up with each commit. The summary is derived from the results instead."""

    outcomes: dict[str, int]
    scores: dict[str, float | None]
    scorer_errors: int
    """Trials with at least one."""
    cost_usd: NotRequired[float]
    """What the agent, the scorers and superseded attempts are known to have spent."""
    unpriced: NotRequired[list[str]]
    """Models with a call of unknown cost."""


class Experiment(TypedDict):
    experiment_id: str
    workspace_id: str
    name: str
    status: Status
    paused: str | None
    failure: Failure | None
    progress: Progress
    tally: Tally
    summary: dict[str, Any] | None
    """None only where the request asked to leave a running experiment's summary out."""
    config: dict[str, Any]
    subject_kind: str | None
    subject_id: str | None
    plan: Plan | None
    """None for an outside client's experiment."""
    scorers: list[PinnedScorer]
    driver: Driver
    driver_id: str | None
    sealed: bool
    max_cost_usd: float | None
    concurrency: int | None
    started_at: float
    finished_at: float | None


# Driving


class Takeover(TypedDict):
    driver: Literal["fleet", "embedded", "caller"]
    driver_id: Name
    concurrency: Positive | None
    dead_driver_id: Name | None
    """A driver that the caller knows to be dead, whose lease therefore need not run out."""
    max_cost_usd: NotRequired[Amount | None]
    """A new cap on the experiment's cost."""


class TrialRef(TypedDict):
    experiment_id: Name
    case_id: Name
    trial: Count


class Dispatch(TypedDict):
    trials: list[tuple[str, int, bool]]
    """Case id, trial, and whether it should jump the queue."""
    shards: list[tuple[int, int]]
    """Ranges of trial numbers to read back. Not empty only when the caller is to launch the finalizer."""
    experiment: Experiment
    running: int
    spare: int
    """How many more of its trials are out than the workers have slots."""
    workers: int


# Working


class Claim(TrialRef):
    trace_id: Name
    """Chosen by the worker. It names the attempt and its lease, so a claim can be repeated."""


class Earlier(TypedDict):
    """A source experiment's result, for a trial that is only to be scored."""

    marks: Marks
    evidence: str
    """The `Evidence` as JSON text."""
    spans: str | None
    """As a JSON array, unless the trace was pruned."""
    settled: list[str]
    """The scorers whose scores stand."""
    as_stored: bool


class Grant(TypedDict):
    workspace_id: str
    attempt: int
    case: str
    """The `CaseBody` as JSON text."""
    earlier: NotRequired[Earlier]


class Commit(Claim):
    marks: Marks
    score_owners: dict[str, str]
    """The scorer behind each score that is not named after its scorer."""
    evidence: str
    """The `Evidence` as JSON text."""
    spans: list[tuple[Name, str]]
    """Each span's id, and the `Span` as JSON text."""


class Release(Claim):
    """Hands a trial back, at no cost in attempts."""

    load_error: str | None


class Sync(TypedDict):
    """A worker's commits, releases and claims, applied in that order in one transaction."""

    worker_id: Name
    commits: list[Commit]
    releases: list[Release]
    claims: list[Claim]


class Synced(TypedDict):
    commits: list[Literal["stored", "repeated", "discarded"]]
    grants: list[Grant | None]


class Heartbeat(TypedDict):
    worker_id: Name
    wire_version: int
    version: Name
    standing: bool
    """False for a worker that serves only the experiment whose `driver_id` is its `worker_id`."""
    slots: Count
    """0 once the worker is leaving."""
    idle_slots: Count
    """The fewest that were idle since the last heartbeat."""
    trace_ids: list[Name]
    finalizing: list[Name]


class Renewal(TypedDict):
    revoked: list[str]
    """Trace ids of attempts that no longer hold a lease."""


class Receipt(TypedDict):
    """What a result declares about its trace, which the finalizer checks."""

    number: int
    case_id: str
    trace_id: str
    span_count: int
    trace_bytes: int
    scores: list[str]
    """The names of the scores that have a value."""


class Ending(TypedDict):
    failure: Failure | None
    """None to complete the experiment."""


# Status


class WorkerStatus(TypedDict):
    worker_id: str
    version: str
    standing: bool
    slots: int
    slots_in_use: int
    silent_s: float
    """Since its last heartbeat."""


class ExperimentStatus(TypedDict):
    experiment_id: str
    workspace_id: str
    name: str
    driver: Driver
    paused: str | None
    progress: Progress
    outcomes: dict[str, int]
    workers: int
    """The live workers that may run its trials."""
    running: int
    queued: int
    """Trials that were sent to the broker, and that no worker has claimed yet."""
    waiting: int
    """Trials that have no result and are not running, whether queued or not."""
    trials_per_s: float
    time_left_s: float | None
    """None while it is paused, has no worker, or has no recent result to judge by."""


class RunningTrial(TrialRef):
    attempt: int
    worker_id: str
    running_s: float


class FleetStatus(TypedDict):
    """What `evalfleet status --json` prints. The totals cover every workspace, since all share the workers."""

    orchestrators: int
    workers: list[WorkerStatus]
    slots: int
    slots_in_use: int
    queued: int
    waiting: int
    """Of the standing fleet's experiments that are not paused: the work that more workers would speed up."""
    trials_per_s: float
    experiments: list[ExperimentStatus]
    slowest: list[RunningTrial]
