"""What a new run takes from earlier ones: the cases of `--failing` and `--regressed`, and `--reuse`'s replies."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.figures import count
from evalfleet_core.client.comparisons import fetch_troubled
from evalfleet_core.client.recordings import check_recordings
from evalfleet_core.model.selection import NothingSelected, Trouble, trouble_in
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
        submission = replace(submission, plan={**submission.plan, "reuse": _reused(registry, reference)})
    return submission


def _narrowed(registry: Registry, submission: Submission, trouble: Trouble, watcher: Watcher) -> Submission:
    plan = submission.plan.copy()
    plan["selection"] = selection = plan["selection"].copy()
    sources = [registry.experiment(reference, summary=False) for reference in selection[trouble]]
    selection[trouble] = [source["experiment_id"] for source in sources]
    named = " or ".join(selection[trouble])
    if others := {source["name"] for source in sources} - {submission.name}:
        watcher.notice(f"{named} is a run of another eval, {min(others)!r}. Its cases are matched by id.")
    among = {name for one in selection[trouble] for name in fetch_troubled(registry, one, trouble)}
    if not among:
        raise NothingSelected(f"{named} has no {trouble} case, so there is nothing to run.")
    if submission.dataset:  # The registry selects a dataset's cases.
        return replace(submission, plan=plan)
    plan["cases_digest"], cases = spool.narrow(Path(submission.folder or ""), selection, among)
    if cases < len(among) and selection.keys() == {trouble}:
        watcher.notice(f"The data no longer has {count(len(among) - cases, f'{trouble} case')} of {named}.")
    return replace(submission, plan=plan, case_count=cases)


def _reused(registry: Registry, reference: str) -> str:
    experiment_id = registry.experiment(reference, summary=False)["experiment_id"]
    if not check_recordings(registry, experiment_id):
        raise InputError(
            f"{experiment_id} has no recordings of its model calls. They were not made over HTTP, or the capture "
            "of message content was switched off."
        )
    return experiment_id
