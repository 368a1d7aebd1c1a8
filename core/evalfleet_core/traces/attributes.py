"""The names of the spans and attributes in a trial's trace.

    eval.case              the root: input, output and outcome
    ├── eval.queue         the Celery task, from its publishing until a worker had claimed the trial
    ├── eval.set_up        the environment's set-up, if the eval has one
    ├── eval.task          the agent, with its tool and model spans beneath it
    │   └── eval.retry     the wait after a provider's transient error; a scorer may have some too
    ├── scorer.NAME        one for each scorer that ran
    ├── eval.tear_down     the environment's tear-down
    └── score.NAME         one for each score with a value, citing its scorer's version

Attributes are those of the Atlan protocol, so that the fleet's traces and an outside harness's read alike.
"""

from collections.abc import Mapping
from typing import Any

from evalfleet_core.base.values import clip, storable, to_json
from evalfleet_core.model.experiments import DIGEST_KEY, Plan
from evalfleet_core.model.results import Measurements, Span

ROOT = "eval.case"
QUEUE = "eval.queue"
AGENT = "eval.task"
RETRY = "eval.retry"
SET_UP = "eval.set_up"
TEAR_DOWN = "eval.tear_down"

TYPE = "atlan.span.type"
INPUT = "atlan.input"
OUTPUT = "atlan.output"
EXPERIMENT_ID = "atlan.eval.experiment_id"
CASE_ID = "atlan.eval.case_id"
RECORD_ID = "atlan.eval.dataset_record_id"
COMPLETE = "atlan.eval.evidence_complete"
SCORE_NAME = "atlan.score.name"
SCORE_VALUE = "atlan.score.value"
SCORE_COMMENT = "atlan.score.comment"
SCORER_ID = "atlan.score.scorer_id"
SCORER_VERSION = "atlan.score.scorer_version"
TOOL_NAME = "gen_ai.tool.name"
TRIAL = "evalfleet.trial"
ATTEMPT = "evalfleet.attempt"
WORKER_ID = "evalfleet.worker.id"
ACCESS_VARIABLES = "evalfleet.access_variables"
ROLE = "evalfleet.role"
OUTCOME = "evalfleet.outcome"
STUBBED = "evalfleet.tool.stubbed"
BLOCKED = "evalfleet.tool.blocked"
SCOPE_VERSION = "otel.scope.version"
UNFINISHED = "evalfleet.unfinished"

MANIFEST_DIGEST = "atlan.metadata.context_manifest_digest"
# Where a span's payloads are, in the Atlan protocol, the GenAI conventions and OpenInference.
INPUTS = (INPUT, "gen_ai.input.messages", "gen_ai.tool.call.arguments", "input.value")
OUTPUTS = (OUTPUT, "gen_ai.output.messages", "gen_ai.tool.call.result", "output.value")

MAX_ATTRIBUTE_CHARS = 256_000


def payload(value: Any) -> str:
    """Return a value as an attribute: text as it is, anything else as JSON."""
    if isinstance(value, str):
        return clip(value, MAX_ATTRIBUTE_CHARS)
    return to_json(storable(value, MAX_ATTRIBUTE_CHARS).value)


def stored_payload(stored: Any) -> str:
    """Return the `payload` of a value that `storable` gave, which seldom needs to be copied again."""
    if not isinstance(stored, str) and len(text := to_json(stored)) <= MAX_ATTRIBUTE_CHARS:
        return text
    return payload(stored)


def stamps(experiment_id: str, case_id: str, config: Mapping[str, Any], plan: Plan | None) -> dict[str, Any]:
    """Return the attributes that every span of a trial carries."""
    attributes = {EXPERIMENT_ID: experiment_id, CASE_ID: case_id}
    if isinstance(digest := config.get(DIGEST_KEY), str):
        attributes[MANIFEST_DIGEST] = digest
    if plan and "dataset" in plan:
        attributes[RECORD_ID] = case_id
    return attributes


def root(
    span_id: str,
    start_ns: int,
    end_ns: int,
    trial: int,
    attempt: int,
    case_input: Any,
    measurements: Measurements,
) -> Span:
    """Make a trial's root span. Whoever ends the trial writes it, and need not be the process that began it."""
    span: Span = {
        "span_id": span_id,
        "parent_span_id": None,
        "name": ROOT,
        "start_ns": start_ns,
        "end_ns": end_ns,
        "status": "ok" if measurements["outcome"] == "ok" else "error",
        "attributes": {
            TYPE: "task",
            TRIAL: trial,
            ATTEMPT: attempt,
            OUTCOME: measurements["outcome"],
            COMPLETE: True,
            INPUT: payload(case_input),
        },
    }
    if measurements["error"]:
        span["status_message"] = measurements["error"]
    return span
