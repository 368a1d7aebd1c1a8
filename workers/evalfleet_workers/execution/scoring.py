"""The scorers' part of a trial."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from evalfleet import Case, Eval
from evalfleet._declare.scorer import Scorer, read_scores
from evalfleet_core.base.values import clip, describe_error, redact, storable
from evalfleet_core.model.experiments import PinnedScorer
from evalfleet_core.model.results import ScoreDetail
from evalfleet_workers.execution.agent_run import Originals, overdue
from evalfleet_workers.execution.steps import FUNCTION, Steps, set_status
from evalfleet_workers.job import AgentRun, Job
from evalfleet_workers.tracing.recording import step_tracer

_MAX_COMMENT_CHARS = 16_000
_MAX_METADATA_BYTES = 64_000


class Scoring:
    """One trial's scoring, and what its scorers have given so far."""

    def __init__(self, ev: Eval, job: Job, steps: Steps, pinned: Mapping[str, PinnedScorer]) -> None:
        earlier = job["rescoring"]
        self.scores = dict(earlier["scores"] if earlier else {})
        self.details: dict[str, ScoreDetail] = dict(earlier["score_details"] if earlier else {})
        self.owners = {name: own["scorer"] for name, own in self.details.items() if own["scorer"] != name}
        self.errors = dict(job["scorer_errors"])
        self.retries = 0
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
            "usage": dict(run["usage"]),
            "duration_s": run["duration_s"],
            "error": run["error"],
            "case": case,
        }
        for scorer in self._due:
            if run["outcome"] == "ok" or scorer.declares_error:
                with step_tracer.start_as_current_span(f"scorer.{scorer.name}", attributes=FUNCTION) as span:
                    if lacking := self._unusable.keys() & scorer.parameters:
                        self.errors[scorer.name] = self._unusable[min(lacking)]
                    elif scorer.name not in self.errors:
                        await self._run_scorer(scorer, arguments)
                    set_status(span, self.errors.get(scorer.name))

    async def _run_scorer(self, scorer: Scorer, arguments: Mapping[str, Any]) -> None:
        fn = partial(scorer.fn, **{name: arguments[name] for name in scorer.parameters})
        call = partial(self._steps.call, scorer.name, fn, scorer.is_async or scorer.inline)
        retries = 0
        while await self._steps.waited_to_retry(scorer.name, called := await call(), retries):
            retries += 1
        self.retries += retries
        if called.timed_out:
            self.errors[scorer.name] = overdue("The scorer", self._steps.timeout_s(scorer.name))
        elif called.error is not None:
            self.errors[scorer.name] = describe_error(called.error)
        else:
            self._enter(scorer.name, called.value)

    def _enter(self, scorer: str, returned: Any) -> None:
        scores, errors = read_scores(scorer, returned)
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
