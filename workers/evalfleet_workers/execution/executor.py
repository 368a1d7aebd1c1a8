"""One trial from start to finish: the agent, then the scorers, then the result and its trace."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

from opentelemetry import context
from opentelemetry.trace import Span

from evalfleet import Case, Eval
from evalfleet._boundary.holding.gate import in_this_process
from evalfleet._boundary.holding.holds import Holds, Providers
from evalfleet._runtime.guard import GuardedRun
from evalfleet._runtime.trial import Trial
from evalfleet._tools.calls import record_calls_in_children
from evalfleet._tools.check import check_stubs, policy_of
from evalfleet._world.folders import TrialFolder
from evalfleet_core.base.values import hide, redact, storable, to_json
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.results import Evidence, Measurements, ToolCall, Usage
from evalfleet_core.secrets.references import resolved_config
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.paid import Paid
from evalfleet_core.traces.verify import score_spans
from evalfleet_workers.execution import agent_run, printing
from evalfleet_workers.execution.calls import (
    Called,
    Caller,
    retain_patches_for_new_tasks,
    retain_patches_for_timers,
)
from evalfleet_workers.execution.cases import Cases
from evalfleet_workers.execution.reporting import Progress, Reporter
from evalfleet_workers.execution.rescoring import total_role_usage, total_usage
from evalfleet_workers.execution.scoring import Scoring, check_scorers
from evalfleet_workers.execution.secrets import (
    access_variables,
    hide_environment_secrets,
    withhold_fleet_variables,
)
from evalfleet_workers.execution.steps import Steps, set_status
from evalfleet_workers.execution.worlds import TryWorld, failure_of
from evalfleet_workers.job import MAX_VALUE_BYTES, SET_UP, AgentRun, Finished, Job, Report
from evalfleet_workers.runners.messages import AgentEnded, CallSeen, SpanSeen, WorkerChannel
from evalfleet_workers.tracing import sink, tool_spans
from evalfleet_workers.tracing.instrumentors import instrument_model_libraries
from evalfleet_workers.tracing.meter import Meter, within
from evalfleet_workers.tracing.roles import Roles

_MAX_CALL_BYTES = MAX_VALUE_BYTES // 8
_UNWINDING_S = 1.0
_SET_UP_WAITS_S = (0.5, 2)
"""The wait before each further try of a set-up."""
_RESCORED = "which ended with its trial, so it cannot score a stored output. Run the eval again."
_CRASHED = "which ended with the agent's process."


class Executor:
    """The executor of one experiment's trials, many at once. Under `Eval.run()` it has no channel to a worker."""

    def __init__(
        self, ev: Eval, experiment: Experiment, run: GuardedRun, worker: WorkerChannel | None
    ) -> None:
        if ev.build:
            ev = ev.configured(resolved_config(experiment["config"]))
        if ev.warm_up:
            ev.warm_up()
        check_stubs(ev.stubs)
        check_scorers(ev.scorers, experiment["scorers"])
        hide_environment_secrets()
        sink.start_tracing()
        instrument_model_libraries()
        run.follow(policy_of(ev.stubs, ev.allow))
        self.task_facts = {attrs.TYPE: "task"}
        if names := access_variables():
            self.task_facts[attrs.ACCESS_VARIABLES] = ",".join(names)
        self.guarded = run
        self.policy = run.policy
        self.eval = ev
        self.experiment = experiment
        self.trials = run.trials
        self.worker = worker
        self.caller = Caller()
        self.reporter = Reporter(worker.send if worker else lambda: None)
        self.caller.on_close.callback(self.reporter.close)
        self.providers = Providers(
            ev.provider_patience_s, ev.quotas, run.ask_about_provider or in_this_process()
        )
        self.cases = Cases(ev, experiment)
        self.pinned = {scorer["name"]: scorer for scorer in experiment["scorers"]}
        code = experiment["plan"] and experiment["plan"]["code"]
        self.left_out = code["left_out"] if code else []
        if worker is None:
            retain_patches_for_timers()
            self.caller.on_close.callback(retain_patches_for_new_tasks, asyncio.all_tasks())
            self.caller.on_close.callback(withhold_fleet_variables())

    async def execute(self, job: Job, report: Report) -> Finished:
        progress, finished = Progress(job, report, self.reporter.note), None
        try:
            finished = await _Execution(self, job, progress).run()
            return finished
        finally:
            progress.close(has_result=finished is not None)


class _Execution:
    """One try of one job."""

    def __init__(self, executor: Executor, job: Job, progress: Progress) -> None:
        experiment, worker = executor.experiment, executor.worker
        self._executor = executor
        self._eval = executor.eval
        self._job = job
        self._progress = progress
        self._holds = Holds(executor.providers)
        self._steps = Steps(executor.eval, job, executor.caller, worker, self._holds)
        self._scoring = Scoring(executor.eval, job, self._steps, executor.pinned)
        self._printed = printing.Tail(echo=job["alone"] or worker is None)
        stamps = attrs.stamps(job["experiment_id"], job["case_id"], experiment["config"], experiment["plan"])
        self._spans = sink.SpanSink(job["trace_id"], stamps)
        if worker and job["alone"]:
            self._spans.on_span = lambda id_, body: worker.send(SpanSeen(job["trace_id"], id_, body))
        self._roles = Roles(executor.eval.prices, executor.trials, progress)
        self._teardown_error: str | None = None
        self._set_up_failed = False

    async def run(self) -> Finished:
        self._root = context.set_value(
            printing.CONTEXT_KEY, self._printed, self._spans.under_root(self._job["root_span_id"])
        )
        token = context.attach(self._root)
        try:
            self._begin_try()
            try:
                run, originals = (
                    self._take_over(run) if (run := self._job["agent_run"]) else await self._run_agent()
                )
                return await self._score(run, originals)
            except BaseException:
                self._world.was_cut_short = True
                await self._end_try(counts=False)
                raise
        finally:
            self._executor.trials.discard(self._trial)
            self._spans.close()
            context.detach(token)

    def _begin_try(self) -> None:
        executor = self._executor
        self._trial = trial = Trial(executor.cases.fresh(self._job), executor.policy, sink.tool_tracer)
        trial.start_tool_span = partial(tool_spans.start, self._spans, int(self._job["root_span_id"], 16))
        trial.holds, trial.roles = self._holds, self._roles
        if executor.worker and self._job["alone"]:
            trial.on_call = partial(_report_call, executor.worker, self._job["trace_id"])
        folder = TrialFolder(executor.guarded.folder)
        self._world = TryWorld(self._eval, trial, folder, self._steps, self._roles, self._root)
        executor.trials.add(trial)

    async def _end_try(self, *, counts: bool) -> None:
        self._trial.agent_running, self._trial.ended = False, True
        self._roles.end_try("agent", counts=counts)
        try:
            await self._world.clear()
        finally:
            self._spans.add_entries(self._roles.end_try("environment", counts=counts))
            self._executor.trials.discard(self._trial)
        self._teardown_error = self._world.teardown_error or self._teardown_error

    async def _set_up(self) -> Called | None:
        """Set up the try's environment, if the eval has one. If that keeps failing, the trial is lost: say how."""
        if self._eval.environment is None:
            return None
        waits_s, tries = [] if self._job["exact"] else list(_SET_UP_WAITS_S), 1
        while error := failure_of(called := await self._world.set_up(), "It", self._eval):
            if called.blocked or not waits_s:
                often = f" {tries} times" if tries > 1 else ""
                self._trial.impose("lost", f"The environment's set-up failed{often}. {error}")
                self._set_up_failed = True
                return Called(error=called.error)
            await self._end_try(counts=False)
            self._steps.announce(SET_UP, after_s=waits_s[0])
            await asyncio.sleep(waits_s.pop(0))
            self._begin_try()
            tries += 1
        self._steps.announce(None)
        return None

    def _take_over(self, run: AgentRun) -> tuple[AgentRun, agent_run.Originals]:
        """Go on from an agent that ran in another process."""
        self._trial.agent_running = False
        hide(run.get("secrets", ()))
        self._printed.add(run["printed"])
        self._spans.dropped = run["dropped_spans"]
        if not run.get("needs_no_world"):
            self._world.lose(_RESCORED if self._job["rescoring"] else _CRASHED)
        return run, agent_run.originals_of(run)

    async def _score(self, run: AgentRun, originals: agent_run.Originals) -> Finished:
        trial, roles = self._trial, self._roles
        # The agent may have changed the case that it was given.
        case = self._world.for_scorers(self._executor.cases.fresh(self._job))
        # A trial of their own, so that scorers are not held to the agent's budget.
        scoring = Trial(trial.case, trial.policy, trial.tracer, agent_running=False, part="scorers")
        scoring.holds, scoring.folder, scoring.roles = self._holds, trial.folder, roles
        scoring.start_tool_span = trial.start_tool_span
        judges = self._progress.follow(Meter(self._eval.prices))
        recorder = self._progress.record(scoring, "scorers", may_replay=True)
        self._executor.trials.add(scoring)
        try:
            with within(scoring, judges):
                if not (self._eval.environment and run["outcome"] == "lost"):
                    await self._scoring.run(case, run, originals)
                record_calls_in_children(scoring)
        finally:
            scoring.ended = True
            self._executor.trials.discard(scoring)
            self._spans.add_entries(recorder.close() + roles.end_try("scorers"))
            scorer_usage = judges.close()
        failed = self._scoring.failed()
        needs_world = any(map(self._world.is_needed_by, failed))
        self._world.was_cut_short |= self._scoring.timed_out
        await self._end_try(counts=True)
        (scorers_roles, by_scorers), (environments, by_environment) = map(
            roles.close, ("scorers", "environment")
        )
        other_roles = total_role_usage(run.get("role_usage", {}), environments)
        finished = self._finish(case, run, scorer_usage, [other_roles, scorers_roles])
        if needs_world:
            finished["marks"]["needs_world"] = True
        if scorer_usage or scorers_roles or environments or "accounted" in run:
            paid = [run.get("accounted", Paid()), judges.accounted(), by_scorers, by_environment]
            finished["accounted"] = Paid.total(paid)
        self._add_guards_findings(finished["marks"], run, scoring)
        return finished

    async def _run_agent(self) -> tuple[AgentRun, agent_run.Originals]:
        ev, worker = self._eval, self._executor.worker
        meter = self._progress.follow(Meter(ev.prices, ev.budget))
        failed_set_up = await self._set_up()
        with sink.step_tracer.start_as_current_span(
            attrs.AGENT, attributes=self._executor.task_facts
        ) as span:
            try:
                called, duration_s, retries = await self._try_until_it_counts(meter, span, failed_set_up)
            finally:
                usage = meter.close()
            self._spans.add_entries(self._roles.end_try("agent"))
            role_usage, by_roles = self._roles.close("agent")
            self._trial.blocks += self._roles.take_blocks()
            run, originals, exact = agent_run.agent_run_of(
                self._trial, called, duration_s, ev.timeout_s, self._executor.left_out, meter.tools_asked_for
            )
            if usage:
                run["usage"] = {**usage, "tool_calls": run["usage"]["tool_calls"]}
                run["accounted"] = meter.accounted()
            if role_usage:
                run["role_usage"], run["accounted"] = role_usage, Paid.total([meter.accounted(), by_roles])
            if self._set_up_failed:
                run["failed_set_up"] = True
            if retries:
                run["retries"] = retries
            if held := self._holds.take_figures():
                run["provider"] = held
            set_status(span, run["error"])
        # Our own quick scorers do not crash, and carrying the run costs more than they do.
        if worker and (self._job["alone"] or not all(scorer.inline for scorer in ev.scorers)):
            run["printed"], run["dropped_spans"] = self._printed.text(), self._spans.dropped
            run["needs_no_world"] = not any(map(self._world.is_needed_by, self._scoring.due(run)))
            # A world cannot be carried to another runner, so there the agent would have to run again.
            portable = (
                None
                if not run["needs_no_world"]
                else run
                if exact
                else agent_run.with_originals(run, originals)
            )
            worker.send_soon(AgentEnded(self._job["trace_id"], portable, self._spans.take()))
            await asyncio.sleep(0)  # Callbacks run in order, so it is sent before a scorer can crash.
        return run, originals

    async def _try_until_it_counts(
        self, meter: Meter, span: Span, failed_set_up: Called | None
    ) -> tuple[Called, float, int]:
        """Return the try that is to be scored, its duration, and how many went before it."""
        retries = reruns = 0
        while failed_set_up is None:
            started = time.perf_counter()
            recorder = self._progress.record(self._trial, "agent", may_replay=not (retries or reruns))
            called = await self._try_agent(meter)
            waited_s = called.waited_s + self._holds.take_uncredited_s()
            duration_s = max(0, time.perf_counter() - started - waited_s)
            if called.timed_out or self._trial.over_budget:
                await self._world.end_agent()
            recording = recorder.close()
            if replayed_s := recorder.replayed_s():  # Neither a crash nor a reuse buys an agent more time.
                duration_s += replayed_s
                if duration_s > self._eval.timeout_s:
                    called = Called(timed_out=True, stack=called.stack)
            # What the agent did wrong before its provider failed stands.
            spoiled = self._steps.end_try(called, stands=self._trial.imposed is not None)
            if spoiled and spoiled.remedy == "lost":
                self._trial.impose("lost", spoiled.reason)
                called = Called()
            may_retry = self._may_retry()
            if not spoiled and (failure := self._roles_failure(called)):
                self._trial.impose("lost", failure)
            self._trial.agent_running = False
            if spoiled and not self._trial.imposed:
                await self._steps.wait_to_call_again(None, span, redact(spoiled.reason), 0)
                meter.restart_budget()
                reruns += 1
            elif may_retry and await self._steps.waited_to_retry(None, span, called, retries):
                retries += 1
            else:
                self._spans.add_entries(recording)
                return called, duration_s, retries + reruns
            await self._end_try(counts=False)
            self._begin_try()
            failed_set_up = await self._set_up()
        return failed_set_up, 0, retries + reruns

    def _roles_failure(self, called: Called) -> str | None:
        if called.roles_timed_out:
            return agent_run.overdue("The simulated user, or another role,", self._eval.timeout_s)
        return self._roles.failure(called.error)

    def _may_retry(self) -> bool:
        """Say whether the agent may be called again. A replay is of its last try."""
        return not (self._trial.imposed or self._job["exact"])

    async def _try_agent(self, meter: Meter) -> Called:
        ev, case = self._eval, self._trial.case
        assert case, "only a child process lacks it"
        task = partial(ev.task, case.input, case=case) if ev.task_takes_case else partial(ev.task, case.input)
        self._trial.admit = meter.admit
        with within(self._trial, meter):
            calling = self._steps.call(None, [task], ev.task_is_async)
            (called,) = await (_until_over_budget(calling, meter) if ev.budget else calling)
            record_calls_in_children(self._trial)
        return called

    def _add_guards_findings(self, measurements: Measurements, run: AgentRun, scoring: Trial) -> None:
        if blocks := [*run.get("blocks", ()), *scoring.blocks, *self._roles.take_blocks()]:
            measurements["blocks"] = storable(blocks, MAX_VALUE_BYTES).value
        if strays := self._executor.guarded.take_strays():
            measurements["stray_blocks"] = storable(strays, MAX_VALUE_BYTES).value
        if "uncalled_stubs" in run:
            called = scoring.stubs_called | self._executor.guarded.stubs_called
            measurements["uncalled_stubs"] = [key for key in run["uncalled_stubs"] if key not in called]

    def _finish(
        self, case: Case, run: AgentRun, scorer_usage: Usage | None, role_usages: list[dict[str, Usage]]
    ) -> Finished:
        job, scoring = self._job, self._scoring
        times_ns = job["started_ns"], time.time_ns()
        if rescoring := job["rescoring"]:
            times_ns = rescoring["times_ns"]
            scorer_usage = total_usage(rescoring["scorer_usage"], scorer_usage)
            role_usages[1] = total_role_usage(rescoring["role_usage"], role_usages[1])
        measurements: Measurements = {
            "outcome": run["outcome"],
            "scores": scoring.scores,
            "scorer_errors": scoring.errors,
            "duration_s": run["duration_s"],
            "usage": run["usage"],
            "error": run["error"],
        }
        if scorer_usage:
            measurements["scorer_usage"] = scorer_usage
        if scoring.files:
            measurements["scorer_files"] = scoring.files
        if role_usage := total_role_usage(*role_usages):
            measurements["role_usage"] = role_usage
        if run.get("failed_set_up"):
            measurements["failed_set_up"] = True
        if self._teardown_error:
            measurements["teardown_error"] = self._teardown_error
        if "retries" in run:
            measurements["retries"] = run["retries"]
        if scorer_retries := scoring.retries + self._steps.scorer_reruns:
            measurements["scorer_retries"] = scorer_retries
        if held := self._holds.take_figures(run.get("provider")):
            measurements["provider"] = held
        pinned = self._executor.pinned
        for span in score_spans(scoring.scores, scoring.details, pinned, job["root_span_id"], time.time_ns()):
            self._spans.add(span)
        root = attrs.root(
            job["root_span_id"], *times_ns, job["trial"], job["attempt"], case.input, measurements
        )
        root["attributes"][attrs.WORKER_ID] = job["worker_id"]
        root["attributes"][attrs.OUTPUT] = attrs.stored_payload(run["output"])
        if rescoring:
            root["attributes"][attrs.COMPLETE] = rescoring["complete"]
        elif job["queue_span"]:  # A trial that is only scored again keeps its agent's times, and its wait.
            self._spans.add(job["queue_span"])
        self._spans.add(root)
        spans = self._spans.take()
        if self._spans.dropped:
            measurements["trace_cut"] = True
        evidence: Evidence = {
            "output": run["output"],
            "tool_calls": run["tool_calls"],
            "traceback": run["traceback"],
            "score_details": scoring.details,
            "truncated": run["truncated"],
            "printed": self._printed.text(),
            "dropped_spans": self._spans.dropped,
            "worker_id": job["worker_id"],
        }
        if scoring.tracebacks:
            evidence["scorer_tracebacks"] = scoring.tracebacks
        if "converted" in run:
            evidence["converted"] = run["converted"]
        if role_usages[1]:
            evidence["role_usage_parts"] = role_usages
        if scoring.types:
            evidence["types"] = scoring.types
        if "tool_requests" in run:
            evidence["tool_requests"] = run["tool_requests"]
        return {
            "marks": measurements,
            "score_owners": scoring.owners,
            "evidence": to_json(evidence),
            "spans": spans,
        }


def _report_call(worker: WorkerChannel, trace_id: str, position: int, call: ToolCall) -> None:
    worker.send(CallSeen(trace_id, position, agent_run.stored_call(call, _MAX_CALL_BYTES)))


async def _until_over_budget(calling: Awaitable[list[Called]], meter: Meter) -> list[Called]:
    """Await the agent. One that is over budget has a moment to end by itself, and is then given up."""
    loop, running = asyncio.get_running_loop(), True
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as cutoff:

            def cut_short() -> None:
                if running:
                    cutoff.reschedule(loop.time() + _UNWINDING_S)

            meter.on_over_budget = partial(loop.call_soon_threadsafe, cut_short)
            try:
                return await calling
            finally:
                running = False
    return [Called()]
