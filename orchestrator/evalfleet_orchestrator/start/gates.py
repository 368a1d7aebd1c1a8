"""Settling a run's gates before it starts, so that a mistake in them costs no night."""

from __future__ import annotations

from typing import TYPE_CHECKING

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.errors import InputError
from evalfleet_core.client.comparisons import PREVIOUS
from evalfleet_core.gates.thresholds import require_scores
from evalfleet_core.model.experiments import Experiment, Gates
from evalfleet_orchestrator.drive.loop import Watcher
from evalfleet_orchestrator.start.submission import Submission

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry


def resolve(registry: Registry, submission: Submission, asked: Gates, watcher: Watcher) -> Gates:
    """Check the gates, and return them with their baseline as an experiment's id."""
    gates = asked.copy()
    if (reference := gates.get("baseline")) == PREVIOUS:
        previous = _previous(registry, submission.name)
        gates["baseline"] = previous["experiment_id"] if previous else None
        if not previous:
            watcher.notice("This eval has no completed run yet, so this one will have no baseline.")
    elif reference is not None:
        baseline = registry.experiment(reference, summary=False)
        if baseline["status"] != "completed":
            state = "failed" if baseline["status"] == "failed" else "is not finished"
            raise InputError(
                f"The baseline {baseline['experiment_id']} {state}. "
                "Name a completed experiment, or use --baseline previous."
            )
        gates["baseline"] = baseline["experiment_id"]
    _check_min_scores(registry, submission, gates.get("min_scores", {}), watcher)
    return gates


def _previous(registry: Registry, name: str) -> Experiment | None:
    return next(registry.experiments(name=name, status="completed", limit=1), None)


def _check_min_scores(
    registry: Registry, submission: Submission, floors: dict[str, float], watcher: Watcher
) -> None:
    """Refuse a score that no scorer is likely to give. A scorer may name its scores as it likes."""
    for name, floor in floors.items():
        if not 0 <= floor <= 1:
            raise InputError(f"--min-score {name}={floor:g} is outside 0 to 1, where every score lies.")
    digests = {scorer["name"]: scorer["digest"] for scorer in submission.scorers}
    if not (unknown := [name for name in floors if name not in digests]):
        return
    previous = _previous(registry, submission.name)
    seen = summary_of(previous)["stats"] if previous else {}
    plain = set(submission.built_in_scorers)
    for scorer in previous["scorers"] if previous else ():
        name = scorer["name"]
        if digests.get(name) == scorer["digest"] and name in seen and seen[name]["scored"]:
            plain.add(name)
    if plain >= digests.keys() and not seen.keys() & unknown:
        require_scores(unknown, digests)
    for name in unknown:
        if name not in seen:
            watcher.notice(
                f"No scorer is named {name!r}. Unless one gives a score of that name, the run exits 2."
            )
