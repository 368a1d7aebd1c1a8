"""A trial's page, and each of its stored values whole."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse

from evalfleet_core.base.figures import as_text, spelled
from evalfleet_core.model.results import Span
from evalfleet_core.traces.messages import has_messages
from evalfleet_core.traces.pool import Pool, pooled_chars
from evalfleet_core.traces.repeats import folded
from evalfleet_core.traces.tree import depth_first
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.http.streaming import streamed
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.reports.case import CaseRun, earlier_runs, trace_of
from evalfleet_registry.store.verdicts import judging
from evalfleet_registry.viewer.pages import PageNumber, Workspace, paged, render, templates
from evalfleet_registry.viewer.trial import calls, failures, waterfall
from evalfleet_registry.viewer.trial.transcript import sources
from evalfleet_registry.viewer.trial.transcript.requests import events_in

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
    "scorer_tracebacks",
    "tool_calls",
    "spans",
]

_EARLIER_RUNS = 10
_TRIALS_LISTED = 20
_INDENTED_CHARS = 500_000

templates.globals |= {"differing_arguments": calls.differing, "users_line": failures.users_line}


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
        trace, pool = trace_of(conn, experiment, result)
        earlier = earlier_runs(conn, experiment, run.case_id, _EARLIER_RUNS)
    for night in earlier:
        night.experiment = judging.settled(store, night.experiment)
    once = folded(trace)
    nodes = list(depth_first(once.spans))
    made = calls.made(result, once.spans, outside=not experiment.plan)
    wanted = calls.expected(result)
    if transcript is None:
        told = sources.of_trial(result, events_in(nodes, once, pool))
    elif transcript == sources.OUTPUT:
        told = sources.of_output(result)
    else:
        told = sources.of_span(pool.whole(_span(trace, transcript)))
    messages = paged(told.entries, messages_page, sources.PER_PAGE)
    numbered = groupby(enumerate(messages.rows, messages.start), key=lambda row: row[1].aside)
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
        messages=messages,
        runs=[(aside, list(rows)) for aside, rows in numbered],
        failed_page=None if told.failed_at is None else told.failed_at // sources.PER_PAGE + 1,
        last_step=failures.last_step(nodes) if result["outcome"] == "timeout" else None,
        replay=failures.replay(experiment, result, pool),
        trace_command=failures.trial_command("trace", experiment, result),
        has_messages=has_messages,
        waterfall=waterfall.waterfall(nodes, once, pool, spans, spans_page),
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
        spans, pool = trace_of(conn, experiment, result) if part == "spans" else ([], Pool({}))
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


def _span(spans: Sequence[Span], span_id: str) -> Span:
    for span in spans:
        if span["span_id"] == span_id:
            return span
    raise NotFound(f"This trial's trace has no span {span_id!r}.")
