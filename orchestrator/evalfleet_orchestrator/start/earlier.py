"""What a new run takes from earlier ones: the cases of `--failing` and `--regressed`, and `--reuse`'s replies."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.figures import count
from evalfleet_core.client import suites
from evalfleet_core.client.comparisons import fetch_troubled
from evalfleet_core.client.recordings import check_recordings
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.selection import NothingSelected, Trouble, trouble_in
from evalfleet_core.suites.arms import arm_of
from evalfleet_orchestrator.cases import spool
from evalfleet_orchestrator.drive.loop import Watcher
from evalfleet_orchestrator.start.submission import Submission

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry


def resolve(registry: Registry, submission: Submission, watcher: Watcher) -> Submission:
    """Return the submission with the ids of the experiments that it names, and only the cases that they select."""
    if trouble := trouble_in(submission.plan.get("selection", {})):
        submission = _narrowed(registry, submission, trouble, watcher)
    if reference := submission.plan.get("reuse"):
        plan = submission.plan.copy()
        del plan["reuse"]
        if reused := _reused(registry, reference, submission, watcher):
            plan["reuse"] = reused
        submission = replace(submission, plan=plan)
    return submission


def _runs_of_the_eval(registry: Registry, reference: str, submission: Submission) -> list[Experiment]:
    """Return the eval's experiments in a suite, or the one that is named. Only a lone eval may name another's."""
    if suite := suites.named(registry, reference, summary=False):
        return [one for one in suite["experiments"] if one["name"] == submission.name]
    named = registry.experiment(reference, summary=False)
    return [named] if named["name"] == submission.name or submission.suite_id is None else []


def _narrowed(registry: Registry, submission: Submission, trouble: Trouble, watcher: Watcher) -> Submission:
    plan = submission.plan.copy()
    plan["selection"] = selection = plan["selection"].copy()
    (reference,) = selection[trouble]
    if not (sources := _runs_of_the_eval(registry, reference, submission)):
        raise NothingSelected(f"{reference} has no run of {submission.name!r}.")
    selection[trouble] = [source["experiment_id"] for source in sources]
    named = " or ".join(selection[trouble])
    if others := {source["name"] for source in sources} - {submission.name}:
        watcher.notice(f"{named} is a run of another eval, {min(others)!r}. Its cases are matched by id.")
    found = {one: _troubled(registry, one, trouble, submission) for one in selection[trouble]}
    selection[trouble] = [one for one, names in found.items() if names]
    if not (among := {name for names in found.values() for name in names}):
        raise NothingSelected(f"{named} has no {trouble} case, so there is nothing to run.")
    if submission.dataset:  # The registry selects a dataset's cases.
        return replace(submission, plan=plan)
    plan["cases_digest"], cases = spool.narrow(Path(submission.folder or ""), selection, among)
    if cases < len(among) and selection.keys() == {trouble}:
        watcher.notice(f"The data no longer has {count(len(among) - cases, f'{trouble} case')} of {named}.")
    return replace(submission, plan=plan, case_count=cases)


def _troubled(registry: Registry, experiment_id: str, trouble: Trouble, submission: Submission) -> list[str]:
    try:
        return fetch_troubled(registry, experiment_id, trouble)
    except RegistryError as error:
        if (
            error.code == "no_baseline" and submission.suite_id
        ):  # A new eval must not keep the others from running.
            return []
        raise


def _reused(registry: Registry, reference: str, submission: Submission, watcher: Watcher) -> str | None:
    """Return the experiment to reuse. In a suite, an eval or an arm that has none is run afresh."""
    sources = _runs_of_the_eval(registry, reference, submission)
    if len(sources) > 1:
        sources = [
            one for one in sources if all(submission.config.get(k) == v for k, v in arm_of(one).items())
        ]
    if not sources:
        lack = f"{reference} has no run of this eval with these settings."
    elif check_recordings(registry, experiment_id := sources[0]["experiment_id"]):
        return experiment_id
    else:
        lack = (
            f"{experiment_id} has no recordings of its model calls. They were not made over HTTP, or the capture "
            "of message content was switched off."
        )
    if submission.suite_id is None:
        raise InputError(lack)
    watcher.notice(f"Nothing is reused. {lack}")
    return None
