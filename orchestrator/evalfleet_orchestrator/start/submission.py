"""What an experiment is started from. Every case is checked and spooled to disk before anything is stored."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

from evalfleet import Eval
from evalfleet._tools.check import check_stubs
from evalfleet_core.base.ids import new_id
from evalfleet_core.client.datasets import Datasets
from evalfleet_core.model.experiments import Experiment, NewExperiment, Plan, ScorerSpec, Selection, Takeover
from evalfleet_core.model.working import FLEET_DRIVER_ID
from evalfleet_orchestrator.cases import read_cases, spool
from evalfleet_orchestrator.start.git import git_state

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

SNAPSHOT_FILE = "snapshot.zip"


class Submission(TypedDict):
    name: str
    config: dict[str, Any]
    plan: Plan
    scorers: list[ScorerSpec]
    subject_kind: Literal["agent", "harness", "skill"] | None
    subject_id: str | None
    case_count: int
    dataset: str | None
    """Its id or name. The registry then selects and counts the cases, and gives their digest."""
    built_in_scorers: NotRequired[list[str]]
    """Those whose only score has the scorer's name."""


def on_the_fleet(concurrency: int | None) -> Takeover:
    return {
        "driver": "fleet",
        "driver_id": FLEET_DRIVER_ID,
        "concurrency": concurrency,
        "dead_driver_id": None,
    }


def prepare(
    ev: Eval, folder: Path, selection: Selection | None = None, *, read_data: bool = True
) -> Submission:
    """Check the eval, and spool its cases into the folder."""
    check_stubs(ev.stubs)
    scorers = [scorer.spec() for scorer in ev.scorers]
    selection = selection or {}
    digest, count = ("", 0) if ev.dataset or not read_data else spool.write(folder, read_cases(ev), selection)
    return {
        "name": ev.name,
        "config": json.loads(json.dumps(ev.config)),
        "plan": {
            "trials": ev.trials,
            "verify_timeout_s": ev.verify_timeout_s,
            "cases_digest": digest,
            "selection": selection,
            "code": None,
            "budgets_cost": bool(ev.budget and ev.budget.max_cost_usd is not None),
            "git": git_state(ev.folder),
        },
        "scorers": scorers,
        "subject_kind": ev.subject_kind,
        "subject_id": ev.subject_id,
        "case_count": count,
        "dataset": ev.dataset,
        "built_in_scorers": [
            scorer.name
            for scorer in ev.scorers
            if getattr(scorer.fn, "__module__", "").startswith("evalfleet.scorers.")
        ],
    }


def submit(registry: "Registry", submission: Submission, folder: Path, driver: Takeover) -> Experiment:
    """Store the experiment. It cannot be dispatched until the last step, when all its cases are there."""
    experiment_id = new_id("experiment")
    source = submission["plan"].get("source")
    # A retry's code is stored already.
    if (code := submission["plan"]["code"]) and not (source and source["command"] == "retry"):
        registry.put_snapshot(code["digest"], (folder / SNAPSHOT_FILE).read_bytes())
    new: NewExperiment = {
        "experiment_id": experiment_id,
        "name": submission["name"],
        "config": submission["config"],
        "plan": submission["plan"],
        "scorers": submission["scorers"],
        "subject_kind": submission["subject_kind"],
        "subject_id": submission["subject_id"],
        "driver": driver["driver"],
        "driver_id": driver["driver_id"],
        "concurrency": driver["concurrency"],
        "max_cost_usd": driver.get("max_cost_usd"),
    }
    if dataset := submission["dataset"]:
        return Datasets(registry).start(dataset, new)
    registry.create_experiment(new)
    if source:
        return copy_from_source(registry, experiment_id)
    for batch in spool.batches(folder):
        registry.add_cases(experiment_id, batch)
    return registry.seal(experiment_id, submission["case_count"])


def copy_from_source(registry: "Registry", experiment_id: str) -> Experiment:
    """Have the registry fill a retry or a rescore, from wherever it had got to."""
    while not registry.call("POST", f"experiments/{experiment_id}/copy")["sealed"]:
        pass
    return registry.experiment(experiment_id, summary=False)
