"""Going on from an experiment that pinned built-in scorers which an upgrade of evalfleet has replaced.

A score must cite the code that gave it, and the old code is gone. So a new experiment pins the scorers as they are
now, scores the stored outputs with those that changed, and runs the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, cast

from evalfleet._declare.fingerprint import is_outdated
from evalfleet_core.model.cases import case_body
from evalfleet_core.model.experiments import Experiment, Plan, ScorerSpec
from evalfleet_orchestrator.cases import spool
from evalfleet_orchestrator.drive.loop import Watcher
from evalfleet_orchestrator.start import gates
from evalfleet_orchestrator.start.deriving import config_of
from evalfleet_orchestrator.start.labels import alike, relabel
from evalfleet_orchestrator.start.launch import Work
from evalfleet_orchestrator.start.submission import Submission

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry


def outdated(pinned: Sequence[ScorerSpec], loaded: Submission) -> list[str]:
    """Name the pinned scorers whose code an upgrade has changed."""
    here = {scorer["name"]: scorer for scorer in loaded.scorers}
    return [own["name"] for own in pinned if own["name"] in here and is_outdated(own, here[own["name"]])]


def edited(pinned: Sequence[ScorerSpec], loaded: Submission) -> bool:
    """Tell whether the loaded scorers differ from the pinned ones in a way that no upgrade explains."""
    here, upgraded = {scorer["name"]: scorer for scorer in loaded.scorers}, outdated(pinned, loaded)
    return here.keys() != {own["name"] for own in pinned} or any(
        _mark(own, own) != _mark(here[own["name"]], own) for own in pinned if own["name"] not in upgraded
    )


def _mark(scorer: ScorerSpec, pinned: ScorerSpec) -> str:
    """Return the digest to compare. The first release's `digest` covered less, so it is of no use."""
    return scorer["digest"] if "built_in_digest" in pinned else scorer["source_digest"]


def has_the_cases(registry: Registry, experiment: Experiment, loaded: Submission) -> bool:
    """Tell whether the loaded cases are the pinned ones, but for ids and columns that are now read another way."""
    if any("built_in_digest" in own for own in experiment["scorers"]) or loaded.dataset:
        return False
    spooled = (
        case_body(body) for batch in spool.batches(Path(loaded.folder or "")) for _, body in batch["cases"]
    )
    pinned = (case_body(case["body"]) for case in registry.cases(experiment["experiment_id"]))
    return all(
        before and now and (alike(before, now) or alike(before, {**now, "expected": None}))
        for before, now in zip_longest(pinned, spooled)
    )


def continuation(registry: Registry, source: Experiment, loaded: Submission, watcher: Watcher) -> Work:
    """Return the work that takes the place of an unfinished experiment, given its eval as it loads now."""
    plan = source["plan"]
    assert plan is not None
    earlier = plan.get("source")
    calls_agent = earlier is None or earlier["calls_agent"]
    config = config_of(registry, source, calls_agent=calls_agent)
    made = Submission(source["name"], config, plan.copy(), list(source["scorers"]))
    made.subject_kind, made.subject_id = source["subject_kind"], source["subject_id"]
    made.concurrency, made.suite_id = source["concurrency"], source["suite_id"]
    made.plan["source"] = {
        "experiment_id": source["experiment_id"],
        "command": "resume",
        "calls_agent": calls_agent,
        "as_stored": earlier is not None and earlier["as_stored"],
    }
    return with_present_scorers(registry, made, loaded, watcher)._replace(replaces=source)


def with_present_scorers(
    registry: Registry, derived: Submission, loaded: Submission, watcher: Watcher
) -> Work:
    """Give a retry or a continuation the scorers of its eval as it loads now, and a baseline that has them too."""
    source, digests = derived.plan["source"], {own["name"]: own["digest"] for own in derived.scorers}
    changed = [own["name"] for own in loaded.scorers if own["digest"] != digests.get(own["name"])]
    watcher.notice(
        f"{source['experiment_id']} pinned {', '.join(changed)} as an older evalfleet had "
        f"{'them' if changed[1:] else 'it'}, so it goes on as a new experiment, which rescores the stored "
        "outputs and runs the rest."
    )
    # The pinned revision of a dataset stays, whatever has become of the dataset.
    loaded = replace(loaded, dataset=None, unread="" if loaded.dataset else loaded.unread)
    derived = replace(derived, scorers=loaded.scorers, folder=loaded.folder)
    relabel(registry, derived, loaded, watcher)
    again = loaded.arguments if source.get("changed_expected") else changed
    source["reads"] = sorted({name for scorer in again for name in loaded.arguments[scorer]})
    pinned = derived.plan.get("gates", {})
    if (baseline_id := pinned.get("baseline")) is None:
        return Work(derived)
    baseline = registry.experiment(baseline_id, summary=False)
    if (
        baseline["status"] != "completed" and baseline["plan"]
    ):  # A rescore that was interrupted along with it.
        pinned = {**pinned, "baseline": baseline["plan"]["source"]["experiment_id"]}
    scoring = replace(loaded, plan=cast(Plan, {**loaded.plan, "code": derived.plan["code"]}))
    derived.plan["gates"], rescore = gates.with_baseline(registry, scoring, pinned, watcher)
    return Work(derived, rescore)


def latest(registry: Registry, experiment: Experiment, watcher: Watcher) -> Experiment:
    """Return the experiment, or the continuation that has taken its place."""
    while successor := experiment["failure"] and experiment["failure"].get("continued_as"):
        watcher.notice(f"{experiment['experiment_id']} went on as {successor}.")
        experiment = registry.experiment(successor, summary=False)
    return experiment
