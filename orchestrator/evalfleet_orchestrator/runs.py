"""`run`, `resume`, `retry` and `rescore`, which all start an experiment or a suite and drive it in the same way.

The heavy imports wait until the eval file is loading in another process, so that the two overlap.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from evalfleet._declare.fingerprint import of_this_release
from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.client import suites
from evalfleet_core.model.experiments import Experiment, Gates, Selection
from evalfleet_core.secrets.config import stored_config
from evalfleet_core.secrets.known import hide_variables
from evalfleet_core.suites.model import Suite, names_a_suite
from evalfleet_orchestrator.drive.loop import Watcher, drive
from evalfleet_orchestrator.start import sweeps, targets, upgrading
from evalfleet_orchestrator.start.deriving import DeriveRequest, derive, plan_of
from evalfleet_orchestrator.start.launch import Work, launch, new_run
from evalfleet_orchestrator.start.loader import Loaded, Loader
from evalfleet_orchestrator.start.submission import Submission
from evalfleet_orchestrator.start.suites import SuiteWork, launch_suite, new_suite

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry
    from evalfleet_orchestrator.drive.drivers import Driver


@dataclass(frozen=True)
class RunRequest:
    """The files and folders that `evalfleet run` names, and the flags that each of its experiments pins."""

    targets: Sequence[str]
    trials: int | None = None
    selection: Selection = field(default_factory=Selection)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    sweep: sweeps.Sweep = field(default_factory=dict)
    max_errors: str = "0"
    early_abort: bool = True
    gates: Gates | None = None
    reuse: str | None = None


@dataclass(frozen=True)
class ResumeRequest:
    """The experiment or suite that `evalfleet resume` goes on with, on its pinned code."""

    reference: str


Request = RunRequest | ResumeRequest | DeriveRequest
_Load = Callable[..., Loader]
_Open = Callable[[int | None], "Driver"]
"""Opens the driver, given the concurrency to have if the command names none."""


@dataclass(frozen=True)
class Driving:
    """How an experiment is driven. A detached one is left to the standing fleet's orchestrators."""

    concurrency: int | None = None
    max_cost_usd: float | None = None
    detach: bool = False


@contextmanager
def run(
    settings: Settings, request: Request, driving: Driving, watcher: Watcher
) -> Iterator[tuple[Registry, Experiment | Suite]]:
    """Start the experiment or the suite, and drive it until it ends or is paused. Ctrl-C pauses it.

    One that has ended, and so leaves nothing to resume or retry, is yielded as it is.
    """
    check_fleet(settings, driving.detach)
    opened: list[Driver] = []
    with ExitStack() as connected:
        with ExitStack() as driven, ExitStack() as loading:

            def load(target: str, selection: Selection, **how: Any) -> Loader:
                return loading.enter_context(closing(Loader(target, selection, **how)))

            def open_(usual: int | None) -> Driver:
                if (
                    not opened
                ):  # A process has one broker in memory, so a second worker would lose tasks to the first.
                    concurrency = driving.concurrency or usual
                    opening = open_driver(settings, registry, concurrency, driving.detach, watcher)
                    opened.append(driven.enter_context(opening))
                return opened[0]._replace(
                    identity={**opened[0].identity, "max_cost_usd": driving.max_cost_usd}
                )

            evals = _begin_loading(request, load) if isinstance(request, RunRequest) else None
            with importing():
                from evalfleet_orchestrator import explain
                from evalfleet_orchestrator.drive.connection import connect
                from evalfleet_orchestrator.drive.drivers import open_driver

            submissions = (
                _submissions(request, evals.result()) if evals and isinstance(request, RunRequest) else []
            )
            registry = connected.enter_context(connect(settings, create=isinstance(request, RunRequest)))
            if isinstance(request, RunRequest):
                work = _new(registry, request, submissions, watcher)
            elif isinstance(request, DeriveRequest):
                work = _derived(registry, request, load, watcher)
            else:
                work = _resumed(registry, request, driving, load, watcher)
            if isinstance(work, SuiteWork):
                submitted = _run_suite(registry, work, open_, loading, watcher)
            else:
                main = _run_experiment(registry, work, open_, loading, watcher)
            may_explain = not isinstance(request, RunRequest) or (request.gates or {}).get("explain")
            if may_explain and not driving.detach:
                if isinstance(work, SuiteWork):
                    ran = suites.fetch(registry, work.suite_id, summary=False)["experiments"]
                else:
                    ran = [registry.experiment(main["experiment_id"], summary=False)]
                explain.as_pinned(registry, ran, open_, watcher)
        # A detached run is reported as it was submitted, however soon it ends.
        if isinstance(work, SuiteWork):
            yield (
                registry,
                submitted
                if driving.detach and work.is_new and submitted
                else suites.fetch(registry, work.suite_id),
            )
        else:
            as_submitted = driving.detach and main["summary"] is not None
            yield registry, main if as_submitted else registry.experiment(main["experiment_id"])


def _begin_loading(request: RunRequest, load: _Load) -> targets.Loading:
    arms = sweeps.arms(request.overrides, request.sweep)
    return targets.Loading(
        targets.expand(request.targets), lambda target: load(target, request.selection, arms=arms)
    )


def _submissions(request: RunRequest, evals: Sequence[Loaded]) -> list[Submission]:
    """Return the experiment of each eval and arm, with what the flags pin."""
    declared = {key for loaded in evals for key in loaded.declared_keys}
    sweeps.check_keys("--set", request.overrides, declared)
    sweeps.check_keys("--sweep", request.sweep, declared)
    sweeps.check_size(sum(len(loaded.configs) for loaded in evals))
    hide_variables(os.environ)
    submissions = [submission for loaded in evals for submission in targets.of_each_arm(loaded)]
    for submission in submissions:
        plan = submission.plan
        plan["trials"] = request.trials or plan["trials"]
        plan["max_errors"], plan["early_abort"] = request.max_errors, request.early_abort
        if request.reuse is not None:
            plan["reuse"] = request.reuse
        if request.sweep:
            plan["sweep_keys"] = list(request.sweep)
        # Again, since the loader is not given the fleet's own variables.
        submission.config = stored_config(submission.config)
    return submissions


def _new(
    registry: Registry, request: RunRequest, submissions: Sequence[Submission], watcher: Watcher
) -> Work | SuiteWork:
    if request.sweep or len(submissions) > 1:
        return new_suite(registry, submissions, request.gates or {})
    return new_run(registry, submissions[0], request.gates or {}, watcher)


def _derived(registry: Registry, request: DeriveRequest, load: _Load, watcher: Watcher) -> Work:
    """Return the retry or the rescore, or a source that leaves nothing to retry."""
    if suite := suites.named(registry, request.reference, summary=False):
        # Or `retry latest` would pass on the suite's last experiment, whatever became of the others.
        raise InputError(
            f"{suite['suite_id']} is a suite, and a retry or a rescore takes one experiment. "
            f"`evalfleet show {suite['suite_id']}` lists them, with their errors."
        )
    source = registry.experiment(request.reference, summary=False)
    request, plan = replace(request, reference=source["experiment_id"]), plan_of(source)
    if request.target is not None:
        loaded = load(request.target, plan.get("selection", {}), scoring=True).result()
        return Work(derive(registry, request, loaded, watcher))
    retry = derive(registry, request, None, watcher)
    if isinstance(retry, Submission) and (upgraded := _if_outdated(registry, source, load)):
        return upgrading.with_present_scorers(registry, retry, upgraded, watcher)
    return Work(retry)


def _resumed(
    registry: Registry, request: ResumeRequest, driving: Driving, load: _Load, watcher: Watcher
) -> Work | SuiteWork:
    if suite := suites.named(registry, request.reference, summary=False):
        running = [one for one in suite["experiments"] if one["status"] == "running"]
        works = [_going_on(registry, one, driving, load, watcher) for one in running]
        return SuiteWork(suite["suite_id"], works, is_new=False)
    experiment = upgrading.latest(registry, registry.experiment(request.reference, summary=False), watcher)
    return _going_on(registry, experiment, driving, load, watcher)


def _going_on(
    registry: Registry, experiment: Experiment, driving: Driving, load: _Load, watcher: Watcher
) -> Work:
    """Return the experiment, or its continuation if its scorers are gone."""
    if experiment["status"] != "running" or (plan := experiment["plan"]) is None:
        return Work(experiment)
    if experiment["driver"] == "caller":
        raise InputError(
            "This experiment was started by Eval.run(), so its code is not stored. "
            f"Go on with it by calling run(resume={experiment['experiment_id']!r})."
        )
    cap_usd = driving.max_cost_usd or experiment["max_cost_usd"] or math.inf
    stays_paused = (
        experiment["pause_kind"] == "cost_cap" and experiment["tally"].get("cost_usd", 0) >= cap_usd
    )
    can_go_on = not stays_paused and (experiment["sealed"] or "source" in plan)
    if can_go_on and (upgraded := _if_outdated(registry, experiment, load)):
        if not experiment["sealed"]:
            experiment = registry.copy_from_source(experiment["experiment_id"])
        return upgrading.continuation(registry, experiment, upgraded, watcher)
    return Work(experiment)


def _if_outdated(registry: Registry, experiment: Experiment, load: _Load) -> Submission | None:
    """Return the experiment's eval as it loads now, if an upgrade has changed a scorer that it pinned."""
    code = experiment["plan"] and experiment["plan"]["code"]
    if not code or all(map(of_this_release, experiment["scorers"])):
        return None
    try:
        loaded = load(code["eval_name"], {}, arms=[experiment["config"]], pinned=(registry, code)).result()
    except InputError:
        # The workers may have packages that this machine lacks. They pause it if they find it outdated.
        if experiment["pause_kind"] == "outdated_scorers":
            raise
        return None
    return loaded if upgrading.outdated(experiment["scorers"], loaded) else None


def _run_experiment(
    registry: Registry, work: Work, open_: _Open, loading: ExitStack, watcher: Watcher
) -> Experiment:
    """Launch and drive the work, and return its experiment as it was launched."""
    if not isinstance(work.experiment, Submission) and work.experiment["status"] != "running":
        return work.experiment
    driver = open_(_concurrency(work))
    launched = launch(registry, work, driver.identity, watcher)
    loading.close()
    with _pausing(registry, [experiment["experiment_id"] for experiment in launched]):
        for experiment in launched:
            watcher.started(experiment)
            _drive(registry, experiment["experiment_id"], driver, watcher)
    return launched[-1]


def _run_suite(
    registry: Registry, work: SuiteWork, open_: _Open, loading: ExitStack, watcher: Watcher
) -> Suite | None:
    """Launch and drive what is left of the suite, if anything is, and return it as it was launched."""
    if not work.works:
        return None
    driver = open_(_concurrency(work.works[0]))
    launched = launch_suite(registry, work, driver.identity, watcher)
    with _pausing(registry, [work.suite_id]):
        loading.close()
        _drive(registry, work.suite_id, driver, watcher)
    return launched


def _concurrency(work: Work) -> int | None:
    experiment = work.experiment
    return experiment.concurrency if isinstance(experiment, Submission) else experiment["concurrency"]


def _drive(registry: Registry, driven_id: str, driver: Driver, watcher: Watcher) -> None:
    if driver.publish:
        drive(registry, driven_id, driver.identity["driver_id"], driver.publish, watcher)


@contextmanager
def _pausing(registry: Registry, driven_ids: Sequence[str]) -> Iterator[None]:
    """Pause these experiments or suites on Ctrl-C."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        reason = f"Interrupted with {str(interrupt) or 'Ctrl-C'}."
        for driven_id in driven_ids:
            try:
                if names_a_suite(driven_id):
                    suites.pause(registry, driven_id, reason)
                else:
                    registry.pause(driven_id, reason)
            except RegistryError as error:
                if error.code != "experiment_frozen":
                    raise


def check_fleet(settings: Settings, detach: bool) -> None:
    if detach and not settings.registry_url:
        raise InputError(
            "--detach needs a standing fleet, or nothing would run the trials. Set EVALFLEET_REGISTRY_URL to "
            "an `evalfleet serve` that has an `evalfleet orchestrator` and an `evalfleet worker`."
        )
    if settings.broker_url and not settings.registry_url:
        raise InputError(
            "EVALFLEET_BROKER_URL is set but EVALFLEET_REGISTRY_URL is not. "
            "Workers need the address of an `evalfleet serve`."
        )
