"""One trial from start to finish: the agent, then the scorers, then the result and its trace."""

import asyncio
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from opentelemetry import context
from opentelemetry.trace import Span, StatusCode

from evalfleet import Case, Eval, _guard, _spans, _trial
from evalfleet import _wire as wire
from evalfleet._scorer import Scorer
from evalfleet._tool import check_stubs
from evalfleet._values import describe_error, to_json
from evalfleet.errors import InputError
from evalfleet_workers.execution import agent, printing, tracing
from evalfleet_workers.execution.calls import Called, Caller
from evalfleet_workers.execution.job import AgentRun, Finished, Job, Suspect, Witness
from evalfleet_workers.execution.scoresheet import Scoresheet
from evalfleet_workers.execution.secrets import hide_environment_secrets, withhold_fleet_variables

_TOLERATED_STALL = 0.1
"""The share of a deadline for which the loop may be blocked before a timeout is blamed on a neighbour."""


class Interrupted(Exception):
    """Carries a KeyboardInterrupt, or its like, from the user's code out of the loop to `Eval.run()`."""


class Executor:
    """Runs one experiment's trials, many at once. A runner gives it a witness; `Eval.run()` has none."""

    def __init__(
        self, ev: Eval, experiment: wire.Experiment, hold: _guard.Hold, witness: Witness | None
    ) -> None:
        check_stubs(ev.stubs)
        _check_scorers(ev, experiment)
        hide_environment_secrets()
        if witness is None:
            withhold_fleet_variables()
        self.eval = ev
        self.hold = hold
        self.witness = witness
        self.caller = Caller()
        self.config = to_json(experiment["config"])
        self.pinned = {scorer["name"]: scorer for scorer in experiment["scorers"]}
        code = experiment["plan"] and experiment["plan"]["code"]
        self.left_out = code["left_out"] if code else []
        self.frame_tracer = tracing.provider().get_tracer(tracing.FRAME_SCOPE)
        self.tool_tracer = tracing.provider().get_tracer(tracing.TOOL_SCOPE)
        hold.stubs = ev.stubs

    async def execute(self, job: Job) -> Finished:
        return await _Execution(self, job).run()


def _check_scorers(ev: Eval, experiment: wire.Experiment) -> None:
    """A score must not cite a version whose code did not produce it."""
    here = {scorer.name: scorer.spec()["source_digest"] for scorer in ev.scorers}
    pinned = {scorer["name"]: scorer["source_digest"] for scorer in experiment["scorers"]}
    if differing := sorted({name for name, _ in here.items() ^ pinned.items()}):
        raise InputError(
            f"These scorers differ here from the versions that the experiment pinned: {', '.join(differing)}. "
            "Install the same packages as where it was started."
        )


class _Execution:
    def __init__(self, executor: Executor, job: Job) -> None:
        self._executor = executor
        self._eval = executor.eval
        self._job = job
        self._watcher = executor.witness if job["alone"] else None
        self._trial = _trial.Trial(self._fresh_case(), self._eval.stubs, executor.tool_tracer)
        self._printed = printing.Tail(echo=job["alone"] or executor.witness is None)
        on_span = partial(self._watcher.span, job["trace_id"]) if self._watcher else None
        stamps = _spans.stamps(job["experiment_id"], job["case_id"])
        self._recording = tracing.Recording(job["trace_id"], stamps, on_span)
        if self._watcher:
            self._trial.on_call = partial(self._watcher.call, job["trace_id"])

    async def run(self) -> Finished:
        scope = tracing.under_root(self._job["trace_id"], self._job["root_span_id"])
        scope = context.set_value(_trial.CONTEXT_KEY, self._trial, scope)
        token = context.attach(context.set_value(printing.CONTEXT_KEY, self._printed, scope))
        self._executor.hold.trials.add(self._trial)
        try:
            if run := self._job["agent_run"]:
                self._trial.agent_running = False
                self._printed.add(run["printed"])
                self._recording.dropped = run["dropped_spans"]
                originals = agent.originals_of(run)
            else:
                run, originals = await self._run_agent()
            # The agent may have changed the case that it was given.
            case = self._fresh_case()
            return self._finish(case, run, await self._score(case, run, originals))
        finally:
            self._executor.hold.trials.discard(self._trial)
            self._recording.close()
            context.detach(token)

    def _fresh_case(self) -> Case:
        job = self._job
        config = json.loads(self._executor.config)
        return Case(**json.loads(job["case"]), id=job["case_id"], trial=job["trial"], config=config)

    async def _run_agent(self) -> tuple[AgentRun, agent.Originals]:
        ev, case, witness = self._eval, self._trial.case, self._executor.witness
        task = partial(ev.task, case.input, case=case) if ev.task_takes_case else partial(ev.task, case.input)
        with self._executor.frame_tracer.start_as_current_span(
            _spans.AGENT, attributes={_spans.TYPE: "task"}
        ) as span:
            started = time.perf_counter()
            called = await self._call(None, task, ev.task_is_async, ev.timeout_s)
            duration_s = time.perf_counter() - started
            run, originals, exact = agent.conclude(
                self._trial, called, duration_s, ev.timeout_s, self._executor.left_out
            )
            _set_status(span, run["error"])
        if witness:
            run["printed"], run["dropped_spans"] = self._printed.text(), self._recording.dropped
            portable = run if exact else agent.with_originals(run, originals)
            witness.agent_ended(self._job["trace_id"], portable, self._recording.take())
        return run, originals

    async def _score(self, case: Case, run: AgentRun, originals: agent.Originals) -> Scoresheet:
        sheet = Scoresheet(self._executor.pinned, self._job["scorer_errors"])
        arguments = {
            "input": case.input,
            "output": originals.output,
            "expected": case.expected,
            "metadata": case.metadata,
            "tool_calls": originals.tool_calls,
            "usage": dict(run["usage"]),
            "duration_s": run["duration_s"],
            "error": run["error"],
            "case": case,
        }
        for scorer in self._eval.scorers:
            if run["outcome"] == "ok" or scorer.declares_error:
                tracer = self._executor.frame_tracer
                with tracer.start_as_current_span(
                    f"scorer.{scorer.name}", attributes={_spans.TYPE: "function"}
                ) as span:
                    if scorer.name not in self._job["scorer_errors"]:
                        await self._run_scorer(scorer, arguments, sheet)
                    _set_status(span, sheet.errors.get(scorer.name))
        return sheet

    async def _run_scorer(self, scorer: Scorer, arguments: dict[str, Any], sheet: Scoresheet) -> None:
        fn = partial(scorer.fn, **{name: arguments[name] for name in scorer.parameters})
        timeout_s = self._eval.scorer_timeout_s
        called = await self._call(scorer.name, fn, scorer.is_async or scorer.inline, timeout_s)
        if called.timed_out:
            sheet.errors[scorer.name] = agent.overdue("The scorer", timeout_s)
        elif called.error is not None:
            sheet.errors[scorer.name] = describe_error(called.error)
        else:
            sheet.enter(scorer.name, called.value)

    async def _call(
        self, scorer: str | None, fn: Callable[[], Any], is_async: bool, timeout_s: float
    ) -> Called:
        witness = self._executor.witness
        if self._watcher:
            self._watcher.step(self._job["trace_id"], scorer, timeout_s)
        stalled_s = witness.stalled_s() if witness else 0
        called = await self._executor.caller.call(fn, is_async, timeout_s)
        if witness is None:
            if not isinstance(called.error, Exception | SystemExit | asyncio.CancelledError | None):
                raise Interrupted from called.error
        elif not self._job["alone"]:
            starved = called.timed_out and witness.stalled_s() - stalled_s > _TOLERATED_STALL * timeout_s
            if starved or isinstance(called.error, MemoryError):
                raise Suspect
        return called

    def _finish(self, case: Case, run: AgentRun, sheet: Scoresheet) -> Finished:
        job = self._job
        marks: wire.Marks = {
            "outcome": run["outcome"],
            "scores": sheet.scores,
            "scorer_errors": sheet.errors,
            "duration_s": run["duration_s"],
            "usage": run["usage"],
            "error": run["error"],
        }
        for span in sheet.spans(job["root_span_id"]):
            self._recording.add(span)
        times_ns = job["started_ns"], time.time_ns()
        root = _spans.root(job["root_span_id"], *times_ns, job["trial"], job["attempt"], case.input, marks)
        root["attributes"][_spans.OUTPUT] = _spans.payload(run["output"])
        if job["link"]:
            root["links"] = [job["link"]]
        self._recording.add(root)
        spans = self._recording.take()
        evidence: wire.Evidence = {
            "output": run["output"],
            "tool_calls": run["tool_calls"],
            "traceback": run["traceback"],
            "score_details": sheet.details,
            "truncated": run["truncated"],
            "printed": self._printed.text(),
            "dropped_spans": self._recording.dropped,
        }
        return {"marks": marks, "score_owners": sheet.owners, "evidence": to_json(evidence), "spans": spans}


def _set_status(span: Span, error: str | None) -> None:
    span.set_status(StatusCode.OK if error is None else StatusCode.ERROR, error)
