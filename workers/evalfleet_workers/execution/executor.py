"""One trial from start to finish: the agent, then the scorers, then the result and its trace."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from opentelemetry import context

from evalfleet import Case, Eval
from evalfleet._runtime import guard
from evalfleet._runtime.trial import TRIAL_KEY, Trial
from evalfleet._tools.check import check_stubs
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.results import Evidence, Measurements, Usage
from evalfleet_core.traces import attributes as attrs
from evalfleet_workers.execution import agent, printing
from evalfleet_workers.execution.calls import Called, Caller
from evalfleet_workers.execution.rescoring import together
from evalfleet_workers.execution.scoresheet import Scoresheet
from evalfleet_workers.execution.scoring import Scoring
from evalfleet_workers.execution.secrets import hide_environment_secrets, withhold_fleet_variables
from evalfleet_workers.execution.steps import Steps, set_status
from evalfleet_workers.job import AgentRun, Finished, Job, Witness
from evalfleet_workers.tracing import instrumentors, meter, recording


class Executor:
    """Runs one experiment's trials, many at once. A runner gives it a witness; `Eval.run()` has none."""

    def __init__(self, ev: Eval, experiment: Experiment, hold: guard.Hold, witness: Witness | None) -> None:
        check_stubs(ev.stubs)
        _check_scorers(ev, experiment)
        hide_environment_secrets()
        if witness is None:
            withhold_fleet_variables()
        self.eval = ev
        self.experiment = experiment
        self.hold = hold
        self.witness = witness
        self.caller = Caller()
        self.config = to_json(experiment["config"]) if experiment["config"] else None
        self.pinned = {scorer["name"]: scorer for scorer in experiment["scorers"]}
        code = experiment["plan"] and experiment["plan"]["code"]
        self.left_out = code["left_out"] if code else []
        instrumentors.switch_on(recording.provider())
        hold.stubs = ev.stubs

    async def execute(self, job: Job) -> Finished:
        return await _Execution(self, job).run()


def _check_scorers(ev: Eval, experiment: Experiment) -> None:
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
        self._steps = Steps(executor.eval, job, executor.caller, executor.witness)
        self._watcher = self._steps.watcher
        self._trial = self._fresh_trial()
        self._printed = printing.Tail(echo=job["alone"] or executor.witness is None)
        on_span = partial(self._watcher.span, job["trace_id"]) if self._watcher else None
        stamps = attrs.stamps(
            job["experiment_id"], job["case_id"], executor.experiment["config"], executor.experiment["plan"]
        )
        self._recording = recording.Recording(job["trace_id"], stamps, on_span)
        self._scoring = Scoring(executor.eval, job, self._steps, executor.pinned)

    async def run(self) -> Finished:
        scope = recording.under_root(self._job["trace_id"], self._job["root_span_id"])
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
            # A trial of their own, so that scorers are not held to the agent's budget.
            scoring = Trial(self._trial.case, self._eval.stubs, self._trial.tracer, agent_running=False)
            judges = meter.Meter(self._eval.prices)
            try:
                with _within(scoring, judges):
                    sheet = await self._scoring.run(case, run, originals)
            finally:
                scorer_usage = judges.close()
            return self._finish(case, run, sheet, scorer_usage)
        finally:
            self._executor.hold.trials.discard(self._trial)
            self._recording.close()
            context.detach(token)

    def _fresh_case(self) -> Case:
        job = self._job
        config = json.loads(self._executor.config) if self._executor.config else {}
        return Case(**json.loads(job["case"]), id=job["case_id"], trial=job["trial"], config=config)

    def _fresh_trial(self) -> Trial:
        trial = Trial(self._fresh_case(), self._eval.stubs, recording.tools)
        if self._watcher:
            trial.on_call = partial(self._watcher.call, self._job["trace_id"])
        return trial

    async def _run_agent(self) -> tuple[AgentRun, agent.Originals]:
        ev, witness, trials = self._eval, self._executor.witness, self._executor.hold.trials
        counting = meter.Meter(ev.prices, ev.budget)
        with recording.frames.start_as_current_span(attrs.AGENT, attributes={attrs.TYPE: "task"}) as span:
            try:
                for retries in itertools.count():
                    started = time.perf_counter()
                    called = await self._try_agent(counting)
                    duration_s = max(0, time.perf_counter() - started - called.waited_s)
                    self._trial.agent_running = False
                    if self._trial.imposed or not await self._steps.waited_to_retry(
                        None, span, called, retries
                    ):
                        break
                    trials.discard(self._trial)
                    self._trial = self._fresh_trial()
                    trials.add(self._trial)
            finally:
                usage = counting.close()
            run, originals, exact = agent.agent_run_of(
                self._trial, called, duration_s, ev.timeout_s, self._executor.left_out
            )
            if usage:
                run["usage"] = {**usage, "tool_calls": run["usage"]["tool_calls"]}
            if retries:
                run["retries"] = retries
            set_status(span, run["error"])
        if witness:
            run["printed"], run["dropped_spans"] = self._printed.text(), self._recording.dropped
            portable = run if exact else agent.with_originals(run, originals)
            await witness.agent_ended(self._job["trace_id"], portable, self._recording.take())
        return run, originals

    async def _try_agent(self, counting: meter.Meter) -> Called:
        ev, case = self._eval, self._trial.case
        task = partial(ev.task, case.input, case=case) if ev.task_takes_case else partial(ev.task, case.input)
        self._trial.admit = counting.admit
        with _within(self._trial, counting):
            calling = self._steps.call(
                None, [self._steps.caller.prepare(task, ev.timeout_s, None)], ev.task_is_async
            )
            (called,) = await (agent.until_over_budget(calling, counting) if ev.budget else calling)
        return called

    def _finish(self, case: Case, run: AgentRun, sheet: Scoresheet, scorer_usage: Usage | None) -> Finished:
        job = self._job
        times_ns = job["started_ns"], time.time_ns()
        if rescoring := job["rescoring"]:
            times_ns, scorer_usage = rescoring["times_ns"], together(rescoring["scorer_usage"], scorer_usage)
        measurements: Measurements = {
            "outcome": run["outcome"],
            "scores": sheet.scores,
            "scorer_errors": sheet.errors,
            "duration_s": run["duration_s"],
            "usage": run["usage"],
            "error": run["error"],
        }
        if scorer_usage:
            measurements["scorer_usage"] = scorer_usage
        if "retries" in run:
            measurements["retries"] = run["retries"]
        if self._scoring.retries:
            measurements["scorer_retries"] = self._scoring.retries
        for span in sheet.spans(job["root_span_id"]):
            self._recording.add(span)
        root = attrs.root(
            job["root_span_id"], *times_ns, job["trial"], job["attempt"], case.input, measurements
        )
        root["attributes"][attrs.OUTPUT] = attrs.stored_payload(run["output"])
        if rescoring:
            root["attributes"][attrs.COMPLETE] = rescoring["complete"]
        if job["link"]:
            root["links"] = [job["link"]]
        self._recording.add(root)
        spans = self._recording.take()
        evidence: Evidence = {
            "output": run["output"],
            "tool_calls": run["tool_calls"],
            "traceback": run["traceback"],
            "score_details": sheet.details,
            "truncated": run["truncated"],
            "printed": self._printed.text(),
            "dropped_spans": self._recording.dropped,
        }
        if "converted" in run:
            evidence["converted"] = run["converted"]
        return {
            "marks": measurements,
            "score_owners": sheet.owners,
            "evidence": to_json(evidence),
            "spans": spans,
        }


@contextmanager
def _within(trial: Trial, counting: meter.Meter) -> Iterator[None]:
    scope = context.set_value(TRIAL_KEY, trial, context.set_value(meter.CONTEXT_KEY, counting))
    token = context.attach(scope)
    try:
        yield
    finally:
        context.detach(token)
