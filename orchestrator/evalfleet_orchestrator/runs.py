"""`run`, `resume`, `retry` and `rescore`, which all start an experiment and drive it in the same way.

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
from evalfleet_core.model.experiments import Experiment, Gates, Plan, Selection
from evalfleet_core.secrets.config import stored_config
from evalfleet_core.secrets.known import hide_variables
from evalfleet_orchestrator.drive.loop import Watcher, drive
from evalfleet_orchestrator.start import upgrading
from evalfleet_orchestrator.start.deriving import DeriveRequest, derive, plan_of
from evalfleet_orchestrator.start.launch import Work, launch, new_run
from evalfleet_orchestrator.start.loader import Loader
from evalfleet_orchestrator.start.submission import Submission

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry
    from evalfleet_orchestrator.drive.drivers import Driver


@dataclass(frozen=True)
class RunRequest:
    """The eval that `evalfleet run` names, and the flags that its experiment pins."""

    target: str
    trials: int | None = None
    selection: Selection = field(default_factory=Selection)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    max_errors: str = "0"
    early_abort: bool = True
    gates: Gates | None = None
    reuse: str | None = None


@dataclass(frozen=True)
class ResumeRequest:
    """The experiment that `evalfleet resume` goes on with, on its pinned code."""

    reference: str


Request = RunRequest | ResumeRequest | DeriveRequest
_Load = Callable[..., Loader]


@dataclass(frozen=True)
class Driving:
    """How an experiment is driven. A detached one is left to the standing fleet's orchestrators."""

    concurrency: int | None = None
    max_cost_usd: float | None = None
    detach: bool = False


@contextmanager
def run(
    settings: Settings, request: Request, driving: Driving, watcher: Watcher
) -> Iterator[tuple[Registry, Experiment]]:
    """Start the experiment, and drive it until it ends or is paused. Ctrl-C pauses it.

    One that has ended, and so leaves nothing to resume or retry, is yielded as it is.
    """
    _check_fleet(settings, driving.detach)
    with ExitStack() as connected:
        with ExitStack() as driven, ExitStack() as loading:

            def load(target: str, selection: Selection, **how: Any) -> Loader:
                return loading.enter_context(closing(Loader(target, selection, **how)))

            loader = None
            if isinstance(request, RunRequest):
                loader = load(request.target, request.selection, overrides=request.overrides)
            with importing():
                from evalfleet_orchestrator.drive.connection import connect
                from evalfleet_orchestrator.drive.drivers import open_driver

            loaded = loader.result() if loader else None
            registry = connected.enter_context(connect(settings, create=isinstance(request, RunRequest)))
            if isinstance(request, RunRequest):
                assert loaded is not None
                work = _new_run(registry, request, loaded, watcher)
            elif isinstance(request, DeriveRequest):
                work = _derived(registry, request, load, watcher)
            else:
                work = _resumed(registry, request, driving, load, watcher)
            main = work.experiment
            if isinstance(main, Submission) or main["status"] == "running":
                usual = main.concurrency if isinstance(main, Submission) else main["concurrency"]
                opening = open_driver(
                    settings, registry, driving.concurrency or usual, driving.detach, watcher
                )
                driver = driven.enter_context(opening)
                launched = launch(
                    registry, work, {**driver.identity, "max_cost_usd": driving.max_cost_usd}, watcher
                )
                main = launched[-1]
                loading.close()
                _drive(registry, launched, driver, watcher)
        # A detached run is reported as it was submitted, however soon it ends.
        submitted = driving.detach and main["summary"] is not None
        yield registry, main if submitted else registry.experiment(main["experiment_id"])


def _derived(registry: Registry, request: DeriveRequest, load: _Load, watcher: Watcher) -> Work:
    """Return the retry or the rescore, or a source that leaves nothing to retry."""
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
) -> Work:
    """Return the experiment, or its continuation if its scorers are gone."""
    experiment = upgrading.latest(registry, registry.experiment(request.reference, summary=False), watcher)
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
        loaded = load(code["eval_name"], {}, pinned=(registry, code)).result()
    except InputError:
        # The workers may have packages that this machine lacks. They pause it if they find it outdated.
        if experiment["pause_kind"] == "outdated_scorers":
            raise
        return None
    return loaded if upgrading.outdated(experiment["scorers"], loaded) else None


def _new_run(registry: Registry, request: RunRequest, loaded: Submission, watcher: Watcher) -> Work:
    plan: Plan = {
        **loaded.plan,
        "trials": request.trials or loaded.plan["trials"],
        "max_errors": request.max_errors,
        "early_abort": request.early_abort,
    }
    if request.reuse is not None:
        plan["reuse"] = request.reuse
    hide_variables(os.environ)
    config = stored_config(loaded.config)  # Again, since the loader is not given the fleet's own variables.
    return new_run(registry, replace(loaded, plan=plan, config=config), request.gates or {}, watcher)


def _drive(registry: Registry, launched: Sequence[Experiment], driver: Driver, watcher: Watcher) -> None:
    try:
        for experiment in launched:
            watcher.started(experiment)
            if driver.publish:
                drive(
                    registry,
                    experiment["experiment_id"],
                    driver.identity["driver_id"],
                    driver.publish,
                    watcher,
                )
    except KeyboardInterrupt as interrupt:
        reason = f"Interrupted with {str(interrupt) or 'Ctrl-C'}."
        for experiment in launched:
            try:
                registry.pause(experiment["experiment_id"], reason)
            except RegistryError as error:
                if error.code != "experiment_frozen":
                    raise


def _check_fleet(settings: Settings, detach: bool) -> None:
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
