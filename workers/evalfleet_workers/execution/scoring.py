"""The scorers' part of a trial."""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

from opentelemetry.trace import Span, set_span_in_context

from evalfleet import Case, Eval
from evalfleet._declare.scorer import Scorer
from evalfleet_core.base.values import describe_error
from evalfleet_core.model.experiments import PinnedScorer
from evalfleet_workers.execution import agent
from evalfleet_workers.execution.calls import Call
from evalfleet_workers.execution.own_spans import OwnSpan
from evalfleet_workers.execution.scoresheet import Scoresheet
from evalfleet_workers.execution.steps import FUNCTION, Steps, set_status
from evalfleet_workers.job import AgentRun, Job
from evalfleet_workers.tracing import recording


class Scoring:
    def __init__(self, ev: Eval, job: Job, steps: Steps, pinned: Mapping[str, PinnedScorer]) -> None:
        self.retries = 0
        self._eval = ev
        self._job = job
        self._steps = steps
        self._pinned = pinned

    async def run(self, case: Case, run: AgentRun, originals: agent.Originals) -> Scoresheet:
        sheet = Scoresheet(self._pinned, self._job["scorer_errors"])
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
        scorers = self._eval.scorers
        if rescoring := self._job["rescoring"]:
            sheet.keep(rescoring["scores"], rescoring["score_details"])
            scorers = [scorer for scorer in scorers if scorer.name not in rescoring["settled"]]
        due = [scorer for scorer in scorers if run["outcome"] == "ok" or scorer.declares_error]
        while due:
            if excuse := self._excuse(first := due[0]):
                with recording.frames.start_as_current_span(
                    f"scorer.{first.name}", attributes=FUNCTION
                ) as span:
                    sheet.errors[first.name] = excuse
                    set_status(span, excuse)
                del due[0]
            else:
                series = list(itertools.takewhile(self._shares_a_thread, due)) or [first]
                del due[: await self._run_scorers(series, arguments, sheet)]
        return sheet

    def _excuse(self, scorer: Scorer) -> str | None:
        """Why the scorer cannot be run."""
        rescoring = self._job["rescoring"]
        if rescoring and (lacking := rescoring["unusable"].keys() & scorer.parameters):
            return rescoring["unusable"][min(lacking)]
        return self._job["scorer_errors"].get(scorer.name)

    def _shares_a_thread(self, scorer: Scorer) -> bool:
        """Not when the job runs alone, since the worker must then hear of each step."""
        return not (scorer.is_async or scorer.inline or self._steps.watcher or self._excuse(scorer))

    async def _run_scorers(self, scorers: list[Scorer], arguments: dict[str, Any], sheet: Scoresheet) -> int:
        """Run the first, and any that can follow it without a pause. Gives how many ran."""
        timeout_s = self._eval.scorer_timeout_s

        def prepare(scorer: Scorer, span: Span) -> Call:
            fn = partial(scorer.fn, **{name: arguments[name] for name in scorer.parameters})
            return self._steps.caller.prepare(fn, timeout_s, set_span_in_context(span))

        spans = [OwnSpan(recording.frames, f"scorer.{scorer.name}", FUNCTION) for scorer in scorers]
        spans[0].start()
        on_loop = scorers[0].is_async or scorers[0].inline
        made = await self._steps.call(scorers[0].name, list(map(prepare, scorers, spans)), on_loop)
        for scorer, span, called in zip(scorers, spans, made, strict=False):
            span.start(called.started_ns)
            retries = 0
            while await self._steps.waited_to_retry(scorer.name, span, called, retries):
                retries += 1
                (called,) = await self._steps.call(scorer.name, [prepare(scorer, span)], on_loop)
            self.retries += retries
            if called.timed_out:
                sheet.errors[scorer.name] = agent.overdue("The scorer", timeout_s)
            elif called.error is not None:
                sheet.errors[scorer.name] = describe_error(called.error)
            else:
                sheet.enter(scorer.name, called.value)
            set_status(span, sheet.errors.get(scorer.name))
            span.end(called.ended_ns)
        return len(made)
