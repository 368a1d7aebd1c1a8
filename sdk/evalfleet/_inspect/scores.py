"""Inspect's scorers as ours, and a task's own metrics over the stored results."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from inspect_ai import Task
from inspect_ai import scorer as theirs
from inspect_ai.util import registry_info

from evalfleet._declare.case import Case
from evalfleet._declare.fingerprint import spec_of
from evalfleet._declare.scorer import Score
from evalfleet._inspect import internals
from evalfleet._inspect.running import RunningSample
from evalfleet._inspect.samples import Samples
from evalfleet._inspect.trials import SAMPLE
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import jsonable
from evalfleet_core.model.summary import TaskMetric

_OF_THE_SOLVER = "solver"
"""The scorer of a task that has none, which passes on the scores that its solver gave."""
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


class Scoring:
    """A task's scorers, by the names that Inspect gives them."""

    def __init__(self, task: Task, scales: Mapping[str, Mapping[str, Any]]) -> None:
        self._task, self._scales = task, scales
        self.scorers: dict[str, theirs.Scorer] = {}
        for scorer in task.scorer or ():
            self.scorers[internals.unique_scorer_name(scorer, list(self.scorers))] = scorer
        if unknown := scales.keys() - (self.scorers or {_OF_THE_SOLVER}):
            names = ", ".join(self.scorers or [_OF_THE_SOLVER])
            raise InputError(f"scales names {min(unknown)!r}, and the task's scorers are {names}.")

    def entries(self) -> Iterator[dict[str, Any]]:
        """Yield what `Eval(scores=...)` takes."""
        for name, scorer in self.scorers.items() or [(_OF_THE_SOLVER, None)]:
            usual = {} if scorer and _is_a_share(scorer) else {"range": (None, None)}
            # A scorer's version follows its arguments, so this one stands for all that decides Inspect's.
            version = json.dumps([self._task.version, scorer and _identity(name, scorer)])
            yield {
                "name": name,
                "scorer": partial(_score, name, version, len(self.scorers) > 1),
                **usual,
                **self._scales.get(name, {}),
            }

    def metrics(self, samples: Samples, results: Iterable[Mapping[str, Any]]) -> list[TaskMetric]:
        """Compute what Inspect would report. Like Inspect, it passes over a trial that has no score."""
        scored = [found for result in results if (found := self._sample_scores(samples, result))]
        task, scorers = self._task, self.scorers
        figures, _ = internals.eval_results(
            len(scored), scored, task.epochs_reducer, list(scorers.values()), task.metrics, list(scorers)
        )
        return [
            TaskMetric(
                score=own.name if own.name == own.scorer or len(scorers) < 2 else f"{own.scorer}/{own.name}",
                reducer=own.reducer,
                name=name,
                value=float(metric.value)
                if metric.value is not None and math.isfinite(metric.value)
                else None,
                samples=own.scored_samples or 0,
            )
            for own in figures.scores
            for name, metric in own.metrics.items()
        ]

    def _sample_scores(self, samples: Samples, result: Mapping[str, Any]) -> dict[str, theirs.SampleScore]:
        found, case_id = {}, result["case_id"]
        for detail in result["score_details"].values():
            if isinstance(kept := detail.get("metadata"), dict) and "inspect_scorer" in kept:
                name, metadata = kept["inspect_scorer"], samples.metadata_of(case_id, result["metadata"])
                fields = {key: kept.get(key) for key in ("answer", "reason", "metadata")}
                found[name] = theirs.SampleScore(
                    score=theirs.Score(
                        value=_revived(kept["value"]), explanation=detail.get("comment"), **fields
                    ),
                    sample_id=samples.id_of(case_id),
                    sample_metadata=metadata | kept.get("sample_metadata", {}),
                    scorer=name if name in self.scorers else None,
                )
        return found


async def _score(name: str, version: str, has_rivals: bool, case: Case, env: object) -> dict[str, Score]:
    """Run one of the task's scorers in its sample. Taking `env` says that it cannot score a stored output."""
    its_run: RunningSample = case.state[SAMPLE]
    state = its_run.state
    assert state and state.scores is not None, "only a solver that has ended is scored"
    # The first scorer also passes on those that the solver gave.
    given = {} if its_run.is_scored else dict(state.scores)
    its_run.is_scored = True
    if scorer := its_run.scorers.get(name):
        score = await its_run.take(partial(scorer, state, theirs.Target(its_run.sample.target)))
        if score is not None:
            given[name] = state.scores[name] = score
    before = its_run.sample.metadata or {}
    changed = {key: own for key, own in state.metadata.items() if not _is_same(before.get(key, ...), own)}
    scores: dict[str, Score] = {}
    for own_name, own in given.items():
        scores |= as_ours(own_name, own, has_rivals, changed)
    return scores


def as_ours(name: str, score: theirs.Score, has_rivals: bool, changed: Mapping[str, Any]) -> dict[str, Score]:
    """Return a score, or one for each key of a dict. The first keeps Inspect's whole, for the metrics."""
    whole = {"inspect_scorer": name, "value": _kept(score.value)}
    whole |= {
        key: own for key in ("answer", "reason", "metadata") if (own := getattr(score, key)) is not None
    }
    if changed:
        whole["sample_metadata"] = changed
    values: Mapping[str, Any] = {name: score.value}
    if isinstance(score.value, Mapping) and score.value:
        values = {f"{name}/{key}" if has_rivals else key: own for key, own in score.value.items()}
    return {
        key: Score(_number(own), None, score.explanation, {"value": _kept(own)} if place else jsonable(whole))
        for place, (key, own) in enumerate(values.items())
    }


def _number(value: Any) -> float | None:
    """Return the number that Inspect reads a value as. One that it would warn of and count as 0 has none."""
    if isinstance(value, str):
        if (known := _GRADES.get(value, _WORDS.get(value.lower()))) is not None:
            return known
        try:
            value = float(value)
        except ValueError:
            return None
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _kept(value: Any) -> Any:
    """Return a value as JSON, which has no NaN for a sample that was left unscored."""
    if isinstance(value, Mapping):
        return {key: _kept(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_kept, value))
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _revived(kept: Any) -> Any:
    if isinstance(kept, dict):
        is_a_float = kept.keys() == {"float"} and kept["float"] in ("nan", "inf", "-inf")
        return float(kept["float"]) if is_a_float else {key: _revived(own) for key, own in kept.items()}
    return list(map(_revived, kept)) if isinstance(kept, list) else kept


def _is_same(before: Any, after: Any) -> bool:
    try:
        return bool(before == after)
    except ValueError:  # An array
        return False


def _is_a_share(scorer: theirs.Scorer) -> bool:
    """Say whether its values lie between 0 and 1: those of Inspect's own, and any whose accuracy is reported."""
    metrics = internals.scorer_metrics(scorer)
    listed = metrics if isinstance(metrics, list) else [metrics]
    groups = [group for entry in listed if isinstance(entry, dict) for group in entry.values()] or [listed]
    return registry_info(scorer).name.startswith("inspect_ai/") or all(
        any(registry_info(metric).name == "inspect_ai/accuracy" for metric in group) for group in groups
    )


def _identity(name: str, scorer: theirs.Scorer) -> list[Any]:
    arguments = json.dumps(
        internals.registry_params(scorer), sort_keys=True, default=lambda own: type(own).__name__
    )
    return [registry_info(scorer).name, arguments, spec_of(name, scorer)["digest"]]
