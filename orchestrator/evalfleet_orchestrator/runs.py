"""`run`, `resume`, `retry` and `rescore`, which all start an experiment and drive it in the same way.

The heavy imports wait until the eval file is loading in another process, so that the two overlap.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.model.experiments import Experiment, Gates, Plan, Selection
from evalfleet_orchestrator.drive.loop import Watcher, drive
from evalfleet_orchestrator.start.deriving import DeriveRequest, derive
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


@dataclass(frozen=True)
class ResumeRequest:
    """The experiment that `evalfleet resume` goes on with, on its pinned code."""

    reference: str


Request = RunRequest | ResumeRequest | DeriveRequest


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
            loader = None
            if not isinstance(request, ResumeRequest) and request.target is not None:
                selection = request.selection if isinstance(request, RunRequest) else None
                loader = loading.enter_context(closing(Loader(request.target, selection)))
            with importing():
                from evalfleet_orchestrator.drive.connection import connect
                from evalfleet_orchestrator.drive.drivers import open_driver

            loaded = loader.result() if loader else None
            registry = connected.enter_context(connect(settings, create=isinstance(request, RunRequest)))
            work = _work(registry, request, loaded, watcher)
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


def _work(registry: Registry, request: Request, loaded: Submission | None, watcher: Watcher) -> Work:
    """Return the experiment to submit, or the stored one that the request comes down to."""
    if isinstance(request, DeriveRequest):
        return Work(derive(registry, request, loaded, watcher))
    if isinstance(request, ResumeRequest):
        experiment = registry.experiment(request.reference, summary=False)
        if experiment["status"] == "running" and experiment["driver"] == "caller":
            raise InputError(
                "This experiment was started by Eval.run(), so its code is not stored. "
                f"Go on with it by calling run(resume={experiment['experiment_id']!r})."
            )
        return Work(experiment)
    assert loaded is not None
    plan: Plan = {
        **loaded.plan,
        "trials": request.trials or loaded.plan["trials"],
        "max_errors": request.max_errors,
        "early_abort": request.early_abort,
    }
    return new_run(registry, replace(loaded, plan=plan), request.overrides, request.gates or {}, watcher)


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
    except KeyboardInterrupt:
        for experiment in launched:
            try:
                registry.pause(experiment["experiment_id"], "Interrupted with Ctrl-C.")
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
