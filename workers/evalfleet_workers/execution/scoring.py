"""The scorers' part of a trial."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from opentelemetry import context
from opentelemetry.trace import Span, set_span_in_context

from evalfleet import Case, Eval
from evalfleet._declare.scorer import Scorer, read_scores
from evalfleet_core.base.values import clip, describe_error, redact, storable
from evalfleet_core.model.experiments import PinnedScorer
from evalfleet_core.model.results import ScoreDetail
from evalfleet_core.model.scale import Scale
from evalfleet_workers.execution.agent_run import Originals, overdue
from evalfleet_workers.execution.calls import Called
from evalfleet_workers.execution.steps import FUNCTION, Steps, set_status
from evalfleet_workers.job import AgentRun, Job
from evalfleet_workers.tracing.recording import step_tracer

_MAX_COMMENT_CHARS = 16_000
_MAX_METADATA_BYTES = 64_000


class _ScorerCall:
    """A scorer with its arguments. Its span starts when it is first called, on whichever thread that is."""

    def __init__(self, scorer: Scorer, arguments: Mapping[str, Any]) -> None:
        self.scorer = scorer
        self.on_loop = scorer.is_async or scorer.inline
        self._arguments = {name: arguments[name] for name in scorer.parameters}
        self._span: Span | None = None

    @property
    def span(self) -> Span:
        self._span = self._span or step_tracer.start_span(f"scorer.{self.scorer.name}", attributes=FUNCTION)
        return self._span

    def __call__(self) -> Any:
        context.attach(set_span_in_context(self.span))  # The call's context ends with it.
        return self.scorer.fn(**self._arguments)


class Scoring:
    """One trial's scoring, and what its scorers have given so far."""

    def __init__(self, ev: Eval, job: Job, steps: Steps, pinned: Mapping[str, PinnedScorer]) -> None:
        earlier = job["rescoring"]
        self.scores = dict(earlier["scores"] if earlier else {})
        self.details: dict[str, ScoreDetail] = dict(earlier["score_details"] if earlier else {})
        self.owners = {name: own["scorer"] for name, own in self.details.items() if own["scorer"] != name}
        self.errors = dict(job["scorer_errors"])
        self.retries = 0
        self.types: dict[str, Any] = {}
        self._due = [scorer for scorer in ev.scorers if not (earlier and scorer.name in earlier["settled"])]
        self._unusable = earlier["unusable"] if earlier else {}
        self._steps = steps
        self._pinned = pinned

    async def run(self, case: Case, run: AgentRun, originals: Originals) -> None:
        arguments = {
            "input": case.input,
            "output": originals.output,
            "expected": case.expected,
            "metadata": case.metadata,
            "tool_calls": originals.tool_calls,
            "tool_requests": [],
            "usage": dict(run["usage"]),
            "duration_s": run["duration_s"],
            "error": run["error"],
            "case": case,
        }
        due = [_ScorerCall(s, arguments) for s in self._due if run["outcome"] == "ok" or s.declares_error]
        for scorer in (call.scorer for call in due):
            if lacking := self._unusable.keys() & scorer.parameters:
                self.errors[scorer.name] = self._unusable[min(lacking)]
        made: list[Called] = []
        for position, call in enumerate(due):
            name, ended_ns = call.scorer.name, None
            if made or name not in self.errors:
                series = list(takewhile(self._can_share_a_thread, due[position:])) or [call]
                made = made or await self._steps.call(name, series, call.on_loop)
                ended_ns = (await self._settle(call, made.pop(0))).ended_ns
            set_status(call.span, self.errors.get(name))
            call.span.end(ended_ns)

    def _can_share_a_thread(self, call: _ScorerCall) -> bool:
        return not (call.on_loop or call.scorer.name in self.errors)

    async def _settle(self, call: _ScorerCall, called: Called) -> Called:
        """Retry the scorer while that may help, and note its scores or its error."""
        scorer, retries = call.scorer, 0
        while await self._steps.waited_to_retry(scorer.name, call.span, called, retries):
            retries += 1
            (called,) = await self._steps.call(scorer.name, [call], call.on_loop)
        self.retries += retries
        if called.timed_out:
            self.errors[scorer.name] = overdue("The scorer", self._steps.timeout_s(scorer.name))
        elif called.error is not None:
            self.errors[scorer.name] = describe_error(called.error)
        else:
            self._enter(scorer.name, called.value, scorer.scale)
        return called

    def _enter(self, scorer: str, returned: Any, scale: Scale) -> None:
        scores, errors = read_scores(scorer, returned, scale)
        for name in (*scores, *errors):
            if name != scorer and (name in self._pinned or name in self.owners):
                self.errors[scorer] = f"It gave a score named {name!r}, and so does another scorer."
                continue
            if name != scorer:
                self.owners[name] = scorer
            if name in errors:
                self.errors[name] = redact(errors[name])
                continue
            score = scores[name]
            self.scores[name] = score.value
            self.details[name] = {"scorer": scorer, "scorer_version": self._pinned[scorer]["version"]}
            if score.comment is not None:
                self.details[name]["comment"] = clip(score.comment, _MAX_COMMENT_CHARS)
            if score.metadata is not None:
                self.details[name]["metadata"] = storable(score.metadata, _MAX_METADATA_BYTES).value
