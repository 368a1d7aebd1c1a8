"""Starting an experiment. Every case is checked and spooled to disk before anything is stored."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from evalfleet import Eval
from evalfleet._tools.check import check_stubs
from evalfleet_core.base.ids import new_id
from evalfleet_core.client.datasets import Datasets
from evalfleet_core.model.experiments import Experiment, NewExperiment, Plan, ScorerSpec, Selection, Takeover
from evalfleet_core.secrets.config import stored_config
from evalfleet_orchestrator.cases import read_cases, spool
from evalfleet_orchestrator.drive.loop import Watcher, take_over
from evalfleet_orchestrator.start.git import git_state
from evalfleet_orchestrator.start.scorable import (
    ExpectedCheck,
    Needs,
    check_dataset,
    check_tool_names,
    needs_of,
)
from evalfleet_workers.project import snapshot

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry


@dataclass
class Submission:
    """A new experiment, checked and ready to be stored."""

    name: str
    config: dict[str, Any]
    plan: Plan
    scorers: list[ScorerSpec]
    subject_kind: str | None = None
    subject_id: str | None = None
    folder: str | None = None
    """Holds its spooled cases and its snapshot. A retry has none, since both are stored already."""
    case_count: int = 0
    dataset: str | None = None
    """The dataset's id or name. The registry then selects and counts the cases, and gives their digest."""
    built_in_scorers: list[str] = field(default_factory=list)
    """The scorers whose only score is known to have the scorer's name."""
    needs: Needs | None = None
    """What the scorers need of `expected`, for checking a dataset's cases, which only the registry has."""
    concurrency: int | None = None
    arguments: dict[str, list[str]] = field(default_factory=dict)
    """The arguments that each scorer takes."""
    unread: str | None = None
    """Why an eval that is only to score has no spooled cases. It is empty where that needs no saying."""
    notices: list[str] = field(default_factory=list)
    """What the user should know of its snapshot."""
    suite_id: str | None = None


def prepare(
    ev: Eval, folder: Path, selection: Selection | None, overrides: Mapping[str, Any] | None = None
) -> Submission:
    """Check the eval, and spool its selected cases into the folder. With no selection, it is only to score.

    `overrides` are set in its config. The secrets that this process knows by now become references.
    """
    check_stubs(ev.stubs)
    scorers = [scorer.spec() for scorer in ev.scorers]
    check_tool_names(ev)
    needs = needs_of(ev)
    config = {} if selection is None else stored_config({**ev.config, **(overrides or {})})
    variables: set[str] = set()
    digest, count, check = "", 0, ExpectedCheck(needs)
    if selection is not None and not ev.dataset:
        digest, count = spool.write(folder, check.watching(read_cases(ev, selection, variables)), selection)
        check.finish_data(ev, limited=selection.keys() == {"limit"})
    plan: Plan = {
        "trials": ev.trials,
        "verify_timeout_s": ev.verify_timeout_s,
        "cases_digest": digest,
        "selection": selection or {},
        "code": None,
        "recorded": True,
        "budgets_cost": bool(ev.budget and ev.budget.max_cost_usd is not None),
        "git": git_state(ev.folder),
    }
    if ev.metrics:
        plan["has_metrics"] = True
    if overrides is not None:
        plan["set_keys"] = sorted(overrides)
    add_case_secrets(plan, variables)
    built_in = [scorer.name for scorer in ev.scorers if scorer.built_in]
    subject = ev.subject_kind, ev.subject_id
    submission = Submission(
        ev.name, config, plan, scorers, *subject, str(folder), count, ev.dataset, built_in, needs
    )
    submission.arguments = {scorer.name: list(scorer.parameters) for scorer in ev.scorers}
    return submission


def add_case_secrets(plan: Plan, variables: Iterable[str]) -> None:
    if names := sorted({*plan.get("case_secrets", ()), *variables}):
        plan["case_secrets"] = names


def start(
    registry: Registry, work: Submission | Experiment, driver: Takeover, watcher: Watcher
) -> Experiment:
    """Store a new experiment, or take over a running one, so that `driver` may dispatch it."""
    if isinstance(work, Submission):
        for notice in work.notices:
            watcher.notice(notice)
        return _submit(registry, work, driver)
    return take_over(registry, work, driver, watcher)


def _submit(registry: Registry, submission: Submission, driver: Takeover) -> Experiment:
    """Store the experiment. It cannot be dispatched until the last step, when all its cases are there."""
    experiment_id, folder = new_id("experiment"), Path(submission.folder or "")
    if submission.folder:
        snapshot.send(registry, folder)
    new: NewExperiment = {
        "experiment_id": experiment_id,
        "name": submission.name,
        "config": submission.config,
        "plan": submission.plan,
        "scorers": submission.scorers,
        "subject_kind": cast(Any, submission.subject_kind),
        "subject_id": submission.subject_id,
        "driver": driver["driver"],
        "driver_id": driver["driver_id"],
        "concurrency": driver["concurrency"],
        "max_cost_usd": driver.get("max_cost_usd"),
        "suite_id": submission.suite_id,
    }
    if submission.dataset:
        if submission.needs:
            check_dataset(Datasets(registry), submission.dataset, submission.needs)
        return Datasets(registry).start(submission.dataset, new)
    registry.create_experiment(new)
    if source := submission.plan.get("source"):
        for batch in spool.batches(folder / source["experiment_id"]) if source.get("own_cases") else ():
            registry.add_cases(experiment_id, batch)
        return registry.copy_from_source(experiment_id)
    for batch in spool.batches(folder):
        registry.add_cases(experiment_id, batch)
    return registry.seal(experiment_id, submission.case_count)
