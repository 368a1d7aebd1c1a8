"""Launching a run, and ahead of it the rescore of its baseline, if it needs one."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from evalfleet_core.gates.verdict import pinned_gates
from evalfleet_core.model.experiments import Experiment, Gates, Takeover
from evalfleet_orchestrator.drive.loop import Watcher
from evalfleet_orchestrator.start import earlier, gates
from evalfleet_orchestrator.start.submission import Submission, start

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry


class Work(NamedTuple):
    """An experiment to submit or to go on with, and a rescore that is to be its baseline."""

    experiment: Submission | Experiment
    rescore: Submission | None = None
    replaces: Experiment | None = None
    """The unfinished experiment of which this is the continuation."""


def new_run(registry: Registry, submission: Submission, asked: Gates, watcher: Watcher) -> Work:
    """Return the work of running a loaded eval under these gates."""
    submission = earlier.resolve(registry, submission, watcher)
    if not asked:
        return Work(submission)
    submission.plan["gates"], rescore = gates.resolve(registry, submission, asked, watcher)
    return Work(submission, rescore)


def launch(registry: Registry, work: Work, driver: Takeover, watcher: Watcher) -> list[Experiment]:
    """Store or take over the work, and return the experiments to drive, in order. The last is the run itself.

    Both are stored before either is driven, so that a standing fleet finishes them whatever becomes of the caller.
    """
    experiment, first = work.experiment, []
    if work.replaces:
        start(registry, work.replaces, driver, watcher)  # Refused while another process is running it.
    if work.rescore:
        assert isinstance(experiment, Submission)
        work.rescore.suite_id = experiment.suite_id
        first.append(start(registry, work.rescore, driver, watcher))
        experiment.plan["gates"]["baseline"] = first[0]["experiment_id"]
    if work.replaces:
        driver = {**driver, "max_cost_usd": driver.get("max_cost_usd") or work.replaces["max_cost_usd"]}
    started = start(registry, experiment, driver, watcher)
    if not first and (awaited := _awaited(registry, started)):
        first.append(start(registry, awaited, driver, watcher))
    return [*first, started]


def _awaited(registry: Registry, experiment: Experiment) -> Experiment | None:
    """Return the experiment's baseline if that is a rescore which was interrupted along with it."""
    if (baseline_id := pinned_gates(experiment).get("baseline")) is None:
        return None
    baseline = registry.experiment(baseline_id, summary=False)
    return baseline if baseline["status"] == "running" else None
