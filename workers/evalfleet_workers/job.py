"""What a trial's execution is given and what it gives back. All of it is JSON, so it can cross processes."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from evalfleet._boundary.replaying.exact import Exact
from evalfleet_core.base.ids import new_span_id
from evalfleet_core.model.blocks import Block
from evalfleet_core.model.results import (
    Measurements,
    ProviderFigures,
    ScoreDetail,
    Span,
    ToolCall,
    ToolRequest,
    Usage,
)
from evalfleet_core.model.scalars import Outcome
from evalfleet_core.model.working import Claim, Commit
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces import pool
from evalfleet_core.traces.model_calls import model_calls, usage_of
from evalfleet_core.traces.paid import Paid

EncodedSpans = list[tuple[str, str]]
"""The id and text of each span and pool entry. A span is encoded once, where it ends, and stored as that text."""

Report = Callable[[Paid, list[str]], object]
"""A function that hears, on any thread, what a job has paid since it last heard, and new parts of its recording."""

MAX_VALUE_BYTES = 8_000_000
"""The limit for an output, and for a trial's tool calls together."""
MAX_PRINTED_CHARS = 64_000

SET_UP, TEAR_DOWN = "\0set-up", "\0tear-down"
"""The names of the environment's steps. Other steps go by their scorer's name, which holds no control character."""
LAST_REPORT_S = 1.0
"""How long a job that is being stopped is given to report its progress."""


class AgentRun(TypedDict):
    """How the agent's part ended: enough to score the trial without running the agent again."""

    outcome: Outcome
    error: str | None
    traceback: str | None
    output: Any
    tool_calls: list[ToolCall]
    truncated: list[str]
    duration_s: float
    usage: Usage
    printed: str
    dropped_spans: int
    originals: str | None
    """The output and tool calls, pickled, where their stored forms differ from them."""
    accounted: NotRequired[Paid]
    """As in a `Commit`. A run that is only scored again was paid for by another experiment."""
    role_usage: NotRequired[dict[str, Usage]]
    failed_set_up: NotRequired[bool]
    needs_no_world: NotRequired[bool]
    """Whether its runner saw that no scorer would miss the trial's world."""
    retries: NotRequired[int]
    provider: NotRequired[ProviderFigures]
    converted: NotRequired[list[str]]
    tool_requests: NotRequired[list[ToolRequest]]
    blocks: NotRequired[list[Block]]
    uncalled_stubs: NotRequired[list[str]]
    secrets: NotRequired[list[str]]
    """What the agent's runner knew to redact, for another runner that scores the trial."""


class Rescoring(TypedDict):
    """What a result of another experiment brings to its job, beside the agent's run."""

    settled: list[str]
    """The scorers that do not run again. The next five fields are theirs."""
    scores: dict[str, float | None]
    score_details: dict[str, ScoreDetail]
    scorer_usage: Usage | None
    scorer_files: dict[str, dict[str, str]]
    role_usage: dict[str, Usage]
    unusable: dict[str, str]
    """The reason why a stored value cannot be scored, by the scorers' argument that would take it."""
    types: NotRequired[dict[str, Any]]
    """As in the earlier result's `Evidence`."""
    times_ns: tuple[int, int]
    """The earlier root's start and end, so that the trace keeps its latency."""
    complete: bool
    """Whether the agent's spans were still there."""


class Delivery(NamedTuple):
    """The Celery task that brought a trial."""

    task_id: str
    queue: str
    published_ns: int | None
    """The time on the orchestrator's clock. An orchestrator that is being upgraded may not send it."""


class Job(Claim):
    """One attempt at a trial, with what its earlier tries have settled."""

    worker_id: str
    attempt: int
    case: str
    root_span_id: str
    started_ns: int
    queue_span: Span | None
    """The span of the Celery task that brought the trial. `Eval.run()` has no queue."""
    alone: bool
    """Whether it has its runner to itself. Only then is a failure charged, and evidence sent as it arises."""
    on_new_runner: bool
    """Whether it is the first job that its runner is given."""
    agent_run: AgentRun | None
    """How the agent ended, if it has. The trial is then only scored."""
    scorer_errors: dict[str, str]
    """Scorers that have already failed, by killing or stalling a runner."""
    rescoring: Rescoring | None
    recorded: list[str]
    """The parts of the recording that its earlier tries and attempts have made."""
    reusable: list[str]
    """Those of the same trial in the experiment that is being reused."""
    exact: Exact | None
    """The terms of `evalfleet replay`, whose job stays in one process."""


class Finished(TypedDict):
    """A trial's result and spans, in the form in which they are committed."""

    marks: Measurements
    score_owners: dict[str, str]
    evidence: str
    spans: EncodedSpans
    accounted: NotRequired[Paid]


class Suspect(Exception):
    """The trial failed in a way that a neighbour could have caused."""


class Exhausted(Suspect):
    """The runner is of no more use: it has no descriptor, thread or memory left, or its folder has been edited."""


class GivenBack(Exception):
    """The trial's provider is away, so its experiment is to pause. The argument says why."""


def queue_span(job: Job, delivery: Delivery, worker_id: str) -> Span:
    """Make the span of a trial's wait, in OpenTelemetry's conventions for messaging."""
    claimed_ns = job["started_ns"]
    return {
        "span_id": new_span_id(),
        "parent_span_id": job["root_span_id"],
        "name": attrs.QUEUE,
        "kind": "consumer",
        # Two machines' clocks may disagree, and a span must not end before it starts.
        "start_ns": min(delivery.published_ns or claimed_ns, claimed_ns),
        "end_ns": claimed_ns,
        "status": "ok",
        "attributes": {
            "messaging.system": "celery",
            "messaging.destination.name": delivery.queue,
            "messaging.message.id": delivery.task_id,
            attrs.WORKER_ID: worker_id,
        },
    }


def commit_of(job: Job, finished: Finished, earlier_spans: EncodedSpans) -> Commit:
    measurements = finished["marks"]
    cut_short = measurements["outcome"] in ("crashed", "timeout") and not job["rescoring"]
    if cut_short and not measurements["usage"]["llm_calls"]:
        # The runner may have died with its count, leaving only the spans that it had passed up.
        spans = [json.loads(span) for span in pool.split(earlier_spans)[0]]
        roles = {span["span_id"]: span["attributes"].get(attrs.ROLE) for span in spans}
        counted = measurements.get("role_usage", {})
        calls = [call for call in model_calls(spans) if roles[call.span_id] not in counted]
        for role in dict.fromkeys(roles[call.span_id] for call in calls):
            own = [call for call in calls if roles[call.span_id] == role]
            if role:
                measurements.setdefault("role_usage", {})[role] = usage_of(own)
            else:
                measurements["usage"] = usage_of(own, measurements["usage"]["tool_calls"])
        paid = Paid.of(call for call in calls if not call.is_reused)
        finished["accounted"] = Paid.total([finished.get("accounted", Paid()), paid])
    return cast(Commit, {**claim_of(job), **finished, "spans": earlier_spans + finished["spans"]})


def claim_of(job: Claim) -> Claim:
    return {
        "experiment_id": job["experiment_id"],
        "case_id": job["case_id"],
        "trial": job["trial"],
        "trace_id": job["trace_id"],
    }
