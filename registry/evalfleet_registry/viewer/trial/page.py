"""A trial's page, and each of its stored values whole."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from sqlalchemy import Connection

from evalfleet_core.analysis.summary import counted
from evalfleet_core.base.figures import as_json, as_text
from evalfleet_core.base.inert import spelled
from evalfleet_core.model.results import Result, Span
from evalfleet_core.traces.messages import has_messages, message
from evalfleet_core.traces.tree import Node, depth_first
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import case_history, comparison
from evalfleet_registry.store.traces import rows as traces
from evalfleet_registry.viewer.pages import Store, Workspace, render, templates
from evalfleet_registry.viewer.trial import calls, waterfall
from evalfleet_registry.viewer.trial import transcript as trial_transcript
from evalfleet_registry.viewer.trial.excerpts import PageNumber, marked, paged

router = APIRouter()

TrialNumber = Annotated[int | None, Query(ge=0, le=2**31 - 1)]
Part = Literal[
    "input",
    "expected",
    "output",
    "metadata",
    "error",
    "traceback",
    "printed",
    "score_details",
    "scorer_errors",
    "tool_calls",
    "spans",
]

_EARLIER_RUNS = 10
_TRIALS_LISTED = 20
_INDENTED_CHARS = 500_000

templates.globals |= {"marked": marked, "differing_arguments": calls.differing}
templates.filters |= {"as_json": as_json, "as_text": as_text}


class _Transcript(NamedTuple):
    stored: list[Any]
    part: Part
    span: Span | None = None


@router.get("/experiments/{experiment_id}/trial")
def trial_page(
    request: Request,
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    case: str,
    trial: TrialNumber = None,
    calls_page: PageNumber = 1,
    messages_page: PageNumber = 1,
    spans_page: PageNumber = 1,
    spans: Literal["model", "tool", "failed"] | None = None,
    transcript: str | None = None,
) -> Response:
    with store.read() as conn:
        experiment = comparison.find(conn, workspace, experiment_id)
        run = case_history.CaseRun(conn, experiment, case)
        shown = run.find(trial)
        result = run.result(conn, shown)
        trace = stored_spans(conn, experiment, result)
        earlier = case_history.earlier_runs(conn, experiment, run.case_id, _EARLIER_RUNS)
    nodes = list(depth_first(trace))
    # Only an outside client's result lacks a record of the calls that its trace shows.
    made = calls.made(result, [] if experiment.plan else trace)
    wanted = calls.expected(result)
    fullest = trial_transcript.fullest_span(nodes)
    told = _transcript(result, nodes, transcript, fullest)
    messages = paged(told.stored, messages_page, trial_transcript.PER_PAGE)
    first_listed = max(
        0, min(run.trials.index(shown) - _TRIALS_LISTED // 2, len(run.trials) - _TRIALS_LISTED)
    )
    return render(
        request,
        "trial.html",
        experiment=experiment,
        result=result,
        run=run,
        siblings=run.trials[first_listed : first_listed + _TRIALS_LISTED],
        earlier=earlier,
        counted=counted,
        made=made,
        wanted=wanted,
        calls=paged(calls.aligned(wanted or [], made.calls()), calls_page, calls.PER_PAGE),
        told=told,
        fullest=fullest,
        messages=messages._replace(rows=list(map(message, messages.rows))),
        has_messages=has_messages,
        waterfall=waterfall.waterfall(nodes, spans, spans_page),
        span_count=len(nodes),
        only=spans,
    )


@router.get("/experiments/{experiment_id}/trial/value")
def whole_value(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    case: str,
    part: Part,
    trial: TrialNumber = None,
    call: Annotated[int | None, Query(ge=1)] = None,
    span: str | None = None,
) -> Response:
    """`call` picks one of `tool_calls` by its number, and `span` one of `spans` by its id."""
    with store.read() as conn:
        experiment = comparison.find(conn, workspace, experiment_id)
        run = case_history.CaseRun(conn, experiment, case)
        result = run.result(conn, run.find(trial))
        value: Any = stored_spans(conn, experiment, result) if part == "spans" else result.get(part)
    if part == "spans" and span is not None:
        value = _span(value, span)
    elif part == "tool_calls" and call is not None:
        if call > len(value):
            raise NotFound(f"This trial has no tool call {call:,}.")
        value = value[call - 1]
    return PlainTextResponse(spelled(as_text(value, _INDENTED_CHARS), multiline=True))


def stored_spans(conn: Connection, experiment: ExperimentRow, result: Result) -> list[Span]:
    if (trace_id := result["trace_id"]) is None:
        return []
    stored = traces.read(conn, experiment.key, [trace_id]).get(trace_id, "[]")
    return sorted(json.loads(stored), key=lambda span: span["start_ns"])


def _span(spans: Sequence[Span], span_id: str) -> Span:
    for span in spans:
        if span["span_id"] == span_id:
            return span
    raise NotFound(f"This trial's trace has no span {span_id!r}.")


def _transcript(
    result: Result, nodes: Sequence[Node], span_id: str | None, fullest: Span | None
) -> _Transcript:
    if span_id is None and (stored := trial_transcript.of_output(result)):
        return _Transcript(stored, "output")
    if span := fullest if span_id is None else _span([node.span for node in nodes], span_id):
        return _Transcript(trial_transcript.of_span(span), "spans", span)
    return _Transcript(trial_transcript.of_input(result), "input")
