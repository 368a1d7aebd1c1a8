"""Starting a suite, whole or not at all, and taking over one that was interrupted."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.ids import new_id
from evalfleet_core.client import deleting, suites
from evalfleet_core.gates.thresholds import flag_of, score_bounds
from evalfleet_core.model.baselines import PREVIOUS
from evalfleet_core.model.experiments import Gates, Takeover
from evalfleet_core.model.selection import NothingSelected
from evalfleet_core.suites.arms import settings_label
from evalfleet_core.suites.model import Suite
from evalfleet_orchestrator.drive.loop import Watcher
from evalfleet_orchestrator.start.launch import Work, launch, new_run
from evalfleet_orchestrator.start.submission import Submission

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_LABELS_SHOWN = 5


class SuiteWork(NamedTuple):
    """The experiments to submit as a new suite, or to go on with in a stored one."""

    suite_id: str
    works: list[Work]
    is_new: bool
    notices: Sequence[str] = ()
    """What to tell the user, after the suite's size."""


class _Notices(Watcher):
    """A watcher that gathers notices, to give each once with the experiments that it is about."""

    def __init__(self) -> None:
        self.about = ""
        self._labels: dict[str, list[str]] = {}

    def notice(self, text: str) -> None:
        self._labels.setdefault(text, []).append(self.about)

    def lines(self, experiments: int) -> list[str]:
        def who(labels: list[str]) -> str:
            more = f" and {len(labels) - _LABELS_SHOWN:,} more" * (len(labels) > _LABELS_SHOWN)
            return (
                "Every experiment" if len(labels) == experiments else "; ".join(labels[:_LABELS_SHOWN]) + more
            )

        return [f"{who(labels)}: {text}" for text, labels in self._labels.items()]


def new_suite(registry: Registry, submissions: Sequence[Submission], asked: Gates) -> SuiteWork:
    """Return the work of running these as one suite. Nothing is stored yet."""
    if asked.get("baseline", PREVIOUS) != PREVIOUS:
        raise InputError(
            "A suite holds each experiment against earlier runs of its own eval and arm, so --baseline takes "
            "only `previous`. `evalfleet accept SUITE` makes an earlier suite that baseline."
        )
    suite_id, notices, works = new_id("suite"), _Notices(), []
    scores = _scores_by_eval(registry, submissions) if any(score_bounds(asked)) else {}
    for submission in submissions:
        submission.suite_id, notices.about = suite_id, _label(submission)
        for text in submission.notices:
            notices.notice(text)
        submission.notices = []
        gates = _binding(asked, submission.name, scores, notices)
        try:
            works.append(
                new_run(registry, submission, {**gates, "alarm_share": 1 / len(submissions)}, notices)
            )
        except NothingSelected as nothing:
            notices.notice(f"Left out. {nothing}")
        except InputError as error:
            raise InputError(f"{notices.about}: {error}") from None
    lines = notices.lines(len(submissions))
    if not works:
        raise NothingSelected("\n".join(lines))
    return SuiteWork(suite_id, works, is_new=True, notices=lines)


def _label(submission: Submission) -> str:
    arm = settings_label({key: submission.config.get(key) for key in submission.plan.get("sweep_keys", ())})
    return f"{submission.name} [{arm}]" if arm else submission.name


def _scores_by_eval(registry: Registry, submissions: Sequence[Submission]) -> dict[str, set[str]]:
    """Return the scores that each eval is known to give: by its scorers' names, and by its last run."""
    scores = {}
    for name, submission in {one.name: one for one in submissions}.items():
        scores[name] = {scorer["name"] for scorer in submission.scorers}
        last = next(registry.experiments(name=name, status="completed", limit=1), None)
        if last and {scorer["name"] for scorer in last["scorers"]} <= scores[name]:
            scores[name] |= summary_of(last)["stats"].keys()
    return scores


def _binding(asked: Gates, name: str, scores: dict[str, set[str]], watcher: Watcher) -> Gates:
    """Return the gates without the bounds on other evals' scores. A score that none is known to give binds all."""
    gates = asked.copy()
    for gate, score, _ in score_bounds(asked):
        if score not in scores[name] and any(score in own for own in scores.values()):
            watcher.notice(f"{flag_of(gate)} does not apply, since there is no score named {score!r}.")
            if gate == "min_score":
                gates["min_scores"] = {
                    key: bound for key, bound in gates["min_scores"].items() if key != score
                }
            else:
                gates["max_scores"] = {
                    key: bound for key, bound in gates["max_scores"].items() if key != score
                }
    return gates


def launch_suite(registry: Registry, work: SuiteWork, driver: Takeover, watcher: Watcher) -> Suite:
    """Store the suite or take it over, and tell the watcher of it."""
    if work.is_new:
        return _store(registry, work, driver, watcher)
    for one in work.works:
        try:
            launch(registry, one, driver, watcher)
        except RegistryError as error:
            if error.code != "experiment_frozen":  # It has ended meanwhile.
                raise
    watcher.suite_started(suite := suites.fetch(registry, work.suite_id, summary=False))
    return suite


def _store(registry: Registry, work: SuiteWork, driver: Takeover, watcher: Watcher) -> Suite:
    """Store every experiment before any may run. If one cannot be stored, none is kept."""
    suites.create(registry, work.suite_id)
    try:
        for one in work.works:
            try:
                launch(registry, one, driver, watcher)
            except InputError as error:  # Only the registry can select a dataset's cases.
                assert isinstance(one.experiment, Submission)
                raise InputError(f"{_label(one.experiment)}: {error}") from None
        watcher.suite_started(suites.fetch(registry, work.suite_id, summary=False))
        for text in work.notices:
            watcher.notice(text)
    except BaseException:
        with suppress(RegistryError):
            suites.cancel(registry, work.suite_id, "The suite could not be started.")
            deleting.remove(registry, work.suite_id)
        raise
    return suites.seal(registry, work.suite_id)
