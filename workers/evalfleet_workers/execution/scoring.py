"""The scorers' part of a trial."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import takewhile
from typing import Any

from opentelemetry import context
from opentelemetry.trace import Span, set_span_in_context

from evalfleet import Case, Eval
from evalfleet._declare import fingerprint
from evalfleet._declare.cells import from_cells
from evalfleet._declare.scorer import Scorer, read_scores
from evalfleet._declare.streams import unread_stream
from evalfleet._world.world import WorldGone
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import (
    REDACTED,
    clip,
    describe_error,
    redact,
    storable,
    to_json,
    user_traceback,
)
from evalfleet_core.model.cases import has_cells
from evalfleet_core.model.experiments import PinnedScorer
from evalfleet_core.model.results import ScoreDetail
from evalfleet_core.model.scale import Scale
from evalfleet_workers.execution.agent_run import Originals, overdue
from evalfleet_workers.execution.calls import Called
from evalfleet_workers.execution.copies import own_copy
from evalfleet_workers.execution.rebuilding import NotRebuilt, rebuilt, recognised, types_of
from evalfleet_workers.execution.steps import FUNCTION, Steps, set_status
from evalfleet_workers.job import AgentRun, Job
from evalfleet_workers.project import scorer_files
from evalfleet_workers.tracing.sink import step_tracer

_MAX_COMMENT_CHARS = 16_000
_MAX_METADATA_BYTES = 64_000


class OutdatedScorers(InputError):
    """This process has been upgraded past built-in scorers that the experiment pinned."""


def check_scorers(scorers: Sequence[Scorer], pinned: Sequence[PinnedScorer]) -> None:
    """Refuse scorers other than the pinned ones, since a score must cite the version that produced it."""
    here = {scorer.name: scorer.fn for scorer in scorers}
    standings = dict.fromkeys(here, "different") | {
        own["name"]: fingerprint.standing(own, here[own["name"]]) if own["name"] in here else "different"
        for own in pinned
    }
    if outdated := sorted(name for name, standing in standings.items() if standing == "outdated"):
        raise OutdatedScorers(
            f"The experiment pinned built-in scorers of another evalfleet release: {', '.join(outdated)}. "
            "With one release installed everywhere, `evalfleet resume` goes on with it."
        )
    if differing := sorted(name for name, standing in standings.items() if standing == "different"):
        raise InputError(
            f"These scorers differ here from the versions that the experiment pinned: {', '.join(differing)}. "
            "Install the same packages as where it was started."
        )


class _ScorerCall:
    """A scorer with its arguments. Its span starts when it is first called, on whichever thread that is."""

    def __init__(self, scorer: Scorer, arguments: Mapping[str, Any]) -> None:
        self.scorer = scorer
        self.on_loop = scorer.is_async or scorer.inline
        self._arguments = {name: arguments[name] for name in scorer.parameters if name != "env"}
        self._case: Case = arguments["case"]
        self._span: Span | None = None
        self.files: dict[str, str] = {}

    @property
    def span(self) -> Span:
        self._span = self._span or step_tracer.start_span(f"scorer.{self.scorer.name}", attributes=FUNCTION)
        return self._span

    def __call__(self) -> Any:
        within = None if self.scorer.inline else context.set_value(scorer_files.CONTEXT_KEY, self.files)
        context.attach(set_span_in_context(self.span, within))  # The call's context ends with it.
        arguments = self._arguments if self.scorer.built_in else own_copy(self._arguments)
        return self.scorer(
            {**arguments, "env": self._case.env} if "env" in self.scorer.parameters else arguments
        )

    def take(self, others: Mapping[str, Any]) -> bool:
        """Take these in place of the arguments of the same names, and tell whether there were any."""
        taken = {name: others[name] for name in others.keys() & self._arguments.keys()}
        self._arguments |= taken
        return bool(taken)


class Scoring:
    """One trial's scoring, and what its scorers have given so far."""

    def __init__(self, ev: Eval, job: Job, steps: Steps, pinned: Mapping[str, PinnedScorer]) -> None:
        earlier = job["rescoring"]
        self.scores = dict(earlier["scores"] if earlier else {})
        self.details: dict[str, ScoreDetail] = dict(earlier["score_details"] if earlier else {})
        self.owners = {name: own["scorer"] for name, own in self.details.items() if own["scorer"] != name}
        self.errors = dict(job["scorer_errors"])
        self.tracebacks: dict[str, str] = {}
        self.files = dict(earlier["scorer_files"] if earlier else {})
        self.retries = 0
        self.timed_out = False
        self.types: dict[str, Any] = earlier.get("types", {}) if earlier else {}
        self._due = [scorer for scorer in ev.scorers if not (earlier and scorer.name in earlier["settled"])]
        self._unusable = dict(earlier["unusable"] if earlier else {})
        self._rebuilt: dict[str, Any] = {}
        """The agent's objects behind the values that `--as-stored` gives in their stored form."""
        self._job = job
        self._steps = steps
        self._pinned = pinned

    def due(self, run: AgentRun) -> list[Scorer]:
        return [scorer for scorer in self._due if run["outcome"] == "ok" or scorer.declares_error]

    def failed(self) -> list[Scorer]:
        names = {self.owners.get(name, name) for name in self.errors}
        return [scorer for scorer in self._due if scorer.name in names] if names else []

    async def run(self, case: Case, run: AgentRun, originals: Originals) -> None:
        arguments = {
            "input": case.input,
            "expected": case.expected,
            "metadata": case.metadata,
            "usage": dict(run["usage"]),
            "duration_s": run["duration_s"],
            "case": case,
            **originals._asdict(),
        }
        if self._job["rescoring"]:
            self._rebuild(arguments, run.get("converted", ()))
        else:
            self.types = {name: types_of(arguments[name], run.get(name)) for name in run.get("converted", ())}
        due = [_ScorerCall(s, arguments) for s in self.due(run)]
        unread = unread_stream(arguments["output"])
        for scorer in (call.scorer for call in due):
            if unread:
                self.errors[scorer.name] = unread
            elif lacking := self._lacking(scorer, run):
                self.errors[scorer.name] = self._unusable[min(lacking)]
        with from_cells(case.expected) if has_cells(self._job["case"]) else nullcontext():
            await self._call(due)

    def _lacking(self, scorer: Scorer, run: AgentRun) -> set[str]:
        """Name the scorer's arguments that cannot be had as the agent gave them."""
        lacking = self._unusable.keys() & scorer.parameters
        # A built-in scorer reads a call's arguments, and has no use for a secret that the tool gave back.
        if scorer.built_in and "tool_calls" in lacking and "tool_calls" not in run["truncated"]:
            asked = [{**call, "result": None, "error": None} for call in run["tool_calls"]]
            return lacking if REDACTED in to_json(asked) else lacking - {"tool_calls"}
        return lacking

    def _rebuild(self, arguments: dict[str, Any], converted: Sequence[str]) -> None:
        """Put the agent's objects in place of their stored forms, where their classes are still there."""
        for name in converted:
            stored = arguments[name]
            try:
                value = rebuilt(stored, self.types[name]) if self.types else recognised(stored)
            except NotRebuilt as why:
                if name in self._unusable:
                    self._unusable[name] += f" It cannot be built again, because {why}."
            else:
                (arguments if self._unusable.pop(name, None) else self._rebuilt)[name] = value

    async def _call(self, due: Sequence[_ScorerCall]) -> None:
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
        if isinstance(called.error, AttributeError) and call.take(self._rebuilt):
            # It was written for the agent's object, and has no use for the stored form.
            (called,) = await self._steps.call(scorer.name, [call], call.on_loop)
        while await self._steps.waited_to_retry(scorer.name, call.span, called, retries):
            retries += 1
            (called,) = await self._steps.call(scorer.name, [call], call.on_loop)
        self.retries += retries
        if call.files:
            self.files[f"{scorer.name}@{self._pinned[scorer.name]['version']}"] = call.files.copy()
        if called.timed_out:
            self.timed_out = True
            self.errors[scorer.name] = overdue("The scorer", self._steps.timeout_s(scorer.name))
            if called.stack:
                self.tracebacks[scorer.name] = called.stack
        elif isinstance(called.error, WorldGone):
            self.errors[scorer.name] = str(called.error)
        elif called.error is not None:
            self.errors[scorer.name] = describe_error(called.error)
            self.tracebacks[scorer.name] = user_traceback(called.error)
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
