"""A trial's page, and each of its stored values whole."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse

from evalfleet_core.base.figures import as_text, spelled
from evalfleet_core.model.results import Result, Span
from evalfleet_core.traces.messages import has_messages, message
from evalfleet_core.traces.pool import Pool, pooled_chars
from evalfleet_core.traces.tree import depth_first
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.http.streaming import streamed
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.db.database import Connection
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports.case import CaseRun, earlier_runs
from evalfleet_registry.store.traces import rows as traces
from evalfleet_registry.store.traces.codec import StoredTrace
from evalfleet_registry.viewer.pages import PageNumber, Workspace, paged, render, templates
from evalfleet_registry.viewer.trial import calls, waterfall
from evalfleet_registry.viewer.trial.transcript import MESSAGES_PER_PAGE, fullest_span, transcript_of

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

templates.globals |= {"differing_arguments": calls.differing}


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
        experiment = experiments.find(conn, workspace, experiment_id)
        run = CaseRun(conn, experiment, case)
        shown = run.find(trial)
        result = run.result(conn, shown)
        trace, pool = stored_spans(conn, experiment, result)
        earlier = earlier_runs(conn, experiment, run.case_id, _EARLIER_RUNS)
    nodes = list(depth_first(trace))
    made = calls.made(result, trace, outside=not experiment.plan)
    wanted = calls.expected(result)
    fullest = fullest_span(nodes)
    asked_for = None if transcript is None else pool.whole(_span(trace, transcript))
    told = transcript_of(result, asked_for, fullest and pool.whole(fullest))
    messages = paged(told.stored, messages_page, MESSAGES_PER_PAGE)
    first_listed = max(
        0, min(run.trials.index(shown) - _TRIALS_LISTED // 2, len(run.trials) - _TRIALS_LISTED)
    )
    return render(
        request,
        "trial/page.html",
        experiment=experiment,
        result=result,
        run=run,
        siblings=run.trials[first_listed : first_listed + _TRIALS_LISTED],
        earlier=earlier,
        made=made,
        wanted=wanted,
        calls=paged(calls.aligned(wanted or [], made.calls), calls_page, calls.PER_PAGE),
        told=told,
        fullest=fullest,
        messages=messages._replace(rows=list(map(message, messages.rows))),
        has_messages=has_messages,
        waterfall=waterfall.waterfall(nodes, pool, spans, spans_page),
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
    """Give a value as plain text. `call` picks one of `tool_calls` by number, and `span` one of `spans` by id."""
    with store.read() as conn:
        experiment = experiments.find(conn, workspace, experiment_id)
        run = CaseRun(conn, experiment, case)
        result = run.result(conn, run.find(trial))
        spans, pool = stored_spans(conn, experiment, result) if part == "spans" else ([], Pool({}))
    value: Any = result.get(part)
    if part == "spans" and span is not None:
        value = pool.whole(_span(spans, span))
    elif part == "spans" and sum(map(pooled_chars, spans)) > _INDENTED_CHARS:
        return streamed(_one_by_one(spans, pool), "text/plain")
    elif part == "spans":
        value = list(map(pool.whole, spans))
    elif part == "tool_calls" and call is not None:
        if call > len(value):
            raise NotFound(f"This trial has no tool call {call:,}.")
        value = value[call - 1]
    return PlainTextResponse(spelled(as_text(value, _INDENTED_CHARS), multiline=True))


def _one_by_one(spans: Sequence[Span], pool: Pool) -> Iterator[str]:
    for index, span in enumerate(spans):
        yield ",\n" if index else "["
        yield spelled(as_text(pool.whole(span)), multiline=True)
    yield "]"


def stored_spans(conn: Connection, experiment: ExperimentRow, result: Result) -> tuple[list[Span], Pool]:
    """Return a trial's pooled spans, and their pool."""
    trace = StoredTrace.empty()
    if (trace_id := result["trace_id"]) is not None:
        trace = traces.read(conn, experiment.key, [trace_id]).get(trace_id, trace)
    return sorted(trace.pooled_spans(), key=lambda span: span["start_ns"]), trace.pool


def _span(spans: Sequence[Span], span_id: str) -> Span:
    for span in spans:
        if span["span_id"] == span_id:
            return span
    raise NotFound(f"This trial's trace has no span {span_id!r}.")
