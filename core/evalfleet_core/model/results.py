"""Cases, results and traces."""

from typing import Annotated, Any, Literal, NotRequired

from annotated_types import Interval, MaxLen
from typing_extensions import TypedDict

from evalfleet_core.model.blocks import Block
from evalfleet_core.model.scalars import Amount, Count, Outcome
from evalfleet_core.model.scale import MAX_SCORE

MAX_ROLES = 20


class CaseBody(TypedDict):
    """A case without its id."""

    input: Any
    expected: Any
    metadata: dict[str, Any]
    tags: list[str]


class ToolCall(TypedDict):
    """One call that an agent made to a tool."""

    name: str
    args: dict[str, Any]
    result: Any
    error: str | None
    stubbed: bool
    defaults: NotRequired[dict[str, Any]]
    """The default of each of the tool's parameters that has one. `args` holds only what was passed."""


class ToolRequest(TypedDict):
    """One call of a tool that the agent's model asked for."""

    name: str
    args: dict[str, Any] | str
    """The text as the model wrote it, where that is no JSON object."""
    defaults: NotRequired[dict[str, Any]]


class ModelUsage(TypedDict):
    """What one trial used of one model."""

    llm_calls: Count
    input_tokens: Count
    output_tokens: Count
    cached_tokens: Count
    duration_s: Amount
    cost_usd: Amount | None
    """None if any call's cost is unknown."""
    known_cost_usd: Amount


class Usage(TypedDict):
    """What the agent, the scorers or a role used in one trial."""

    input_tokens: Count
    output_tokens: Count
    llm_calls: Count
    tool_calls: Count
    cost_usd: Amount | None
    models: NotRequired[dict[str, ModelUsage]]
    reused_calls: NotRequired[Count]
    """How many of the calls were answered from another experiment's recording."""
    reused_cost_usd: NotRequired[Amount]
    """Their part of the cost, which was not paid again."""


class ProviderFigures(TypedDict):
    """What the models' providers cost in time."""

    refused: Count
    """Requests that were refused or that failed, and whose answer the agent or the scorer never saw."""
    waited_s: Amount


class Measurements(TypedDict):
    """The small part of a result, from which every summary is derived. It is stored and sent as `marks`."""

    outcome: Outcome
    scores: dict[str, Annotated[float, Interval(ge=-MAX_SCORE, le=MAX_SCORE)] | None]
    """By score name. None is an abstention."""
    scorer_errors: dict[str, str]
    """By scorer name, or by score name where a scorer gave several and only that one was unusable."""
    duration_s: Annotated[float, Interval(ge=0, le=1e9)]
    usage: Usage
    error: str | None
    """One short statement, such as `ValueError: no such order`."""
    packages: NotRequired[Annotated[str, MaxLen(64)]]
    """The digest of the Python and package versions that ran the agent."""
    scorer_usage: NotRequired[Usage]
    scorer_files: NotRequired[dict[str, dict[str, str]]]
    """By a scorer's `NAME@VERSION`, the digest of each pinned file that it read, by the file's path."""
    role_usage: NotRequired[dict[str, Usage]]
    """By role, for those that called a model."""
    failed_set_up: NotRequired[bool]
    """Whether it is `lost` because its environment could not be set up, which may be the worker's fault."""
    teardown_error: NotRequired[str]
    """How the environment's tear-down failed. The trial's outcome and scores stand."""
    needs_world: NotRequired[bool]
    """Whether a scorer failed that could read the trial's world, so that a retry must run the agent again."""
    retries: NotRequired[Count]
    """How often the agent was called again, after a transient error or a try that its provider spoiled."""
    scorer_retries: NotRequired[Count]
    provider: NotRequired[ProviderFigures]
    trace_cut: NotRequired[bool]
    """Whether spans were dropped from the middle of its trace."""
    blocks: NotRequired[list[Block]]
    """What the guard kept the agent and the scorers from doing."""
    stray_blocks: NotRequired[list[Block]]
    """What it stopped outside any trial. A process adds each destination to the next result that it has."""
    uncalled_stubs: NotRequired[list[str]]
    """Absent if the eval has no stubs, or if the agent's process died."""


class ScoreDetail(TypedDict):
    """Which scorer gave a score, and what it said about it."""

    scorer: str
    scorer_version: int
    comment: NotRequired[str]
    metadata: NotRequired[Any]


class Evidence(TypedDict):
    """The large part of a result, which the registry stores without reading it."""

    output: Any
    tool_calls: list[ToolCall]
    traceback: str | None
    """Of the agent's exception, or its stack at the deadline."""
    scorer_tracebacks: NotRequired[dict[str, str]]
    """The same for each scorer that raised or timed out."""
    score_details: dict[str, ScoreDetail]
    truncated: list[str]
    """Which of `output` and `tool_calls` were too large to store whole."""
    converted: NotRequired[list[str]]
    """Which of them were changed by storing, as an object is when it becomes JSON or a secret is redacted.

    `error` and `tool_requests` may be listed too.
    """
    types: NotRequired[dict[str, Any]]
    """The classes that the `converted` values were made of, and where their secrets came from, for a rescore."""
    tool_requests: NotRequired[list[ToolRequest]]
    """All that the agent's model asked for, if it asked for a tool of which no call was recorded."""
    role_usage_parts: NotRequired[list[dict[str, Usage]]]
    """Where scorers had roles, the `role_usage` without them and their own, for a rescore."""
    printed: str
    dropped_spans: int
    worker_id: NotRequired[str | None]
    """The worker that ended the trial. A `Result` has None where there was none."""


class CaseName(TypedDict):
    """The ids of a case, wherever a document names one."""

    case_id: str
    case_alias: NotRequired[str]
    """For a dataset's record, the id it had in the pushed file."""


class Result(CaseName, CaseBody, Measurements, Evidence):
    """How a trial ended, with its case. It is one line of `evalfleet export`."""

    trial: int
    attempts: int
    trace_id: str | None
    dataset_record_id: str | None
    counted: NotRequired[dict[str, float | None]]
    """What the trial counts as in each score's headline, where a failed one counts as the worst value."""


class Span(TypedDict):
    """One span, as the registry stores it."""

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
    pooled: NotRequired[list[Any]]
    """Where in its trace's pool its long values are, until it is made whole."""


class Trace(TypedDict):
    """The spans of one trial."""

    trace_id: str
    spans: list[Span]
    pool: NotRequired[dict[str, str]]
    """The entries that its spans refer to, if they are pooled."""
