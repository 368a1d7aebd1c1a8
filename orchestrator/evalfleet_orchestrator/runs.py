"""`evalfleet run` and `evalfleet resume`.

The heavy imports wait until the eval file is loading in another process, so that the two overlap.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.model.experiments import Experiment, Gates, Plan, Selection, Takeover
from evalfleet_orchestrator import gates
from evalfleet_orchestrator.drive.watcher import Watcher
from evalfleet_orchestrator.start.loader import loading
from evalfleet_orchestrator.start.submission import Submission, on_the_fleet, submit

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry
    from evalfleet_orchestrator.drive.drivers import Driver

Driven = Iterator[tuple["Registry", Experiment]]


@dataclass(frozen=True)
class RunRequest:
    target: str
    concurrency: int | None = None
    trials: int | None = None
    selection: Selection = field(default_factory=Selection)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    max_errors: str = "0"
    early_abort: bool = True
    max_cost_usd: float | None = None
    gates: "Gates | None" = None

    def applied_to(self, submission: Submission) -> Submission:
        plan: Plan = {
            **submission["plan"],
            "trials": self.trials or submission["plan"]["trials"],
            "max_errors": self.max_errors,
            "early_abort": self.early_abort,
        }
        return {**submission, "config": {**submission["config"], **self.overrides}, "plan": plan}


@contextmanager
def run(settings: Settings, request: RunRequest, watcher: Watcher) -> Driven:
    """Start an experiment and drive it until it ends or is paused. Ctrl-C pauses it."""
    check_fleet(settings)
    with ExitStack() as connected:
        with ExitStack() as driving:
            with loading(request.target, request.selection) as loader:
                with importing():
                    from evalfleet_orchestrator.drive.connection import connect
                    from evalfleet_orchestrator.drive.drivers import open_driver

                submission = request.applied_to(loader.result())
                registry = connected.enter_context(connect(settings))
                submission = gates.pinned(registry, submission, request.gates, watcher)
                driver = driving.enter_context(open_driver(settings, registry, request.concurrency, watcher))
                experiment = submit(
                    registry, submission, loader.folder, capped(driver.identity, request.max_cost_usd)
                )
            drive_to_end(registry, experiment, driver, watcher)
        yield registry, registry.experiment(experiment["experiment_id"])


@contextmanager
def resume(
    settings: Settings,
    reference: str,
    concurrency: int | None,
    watcher: Watcher,
    max_cost_usd: float | None = None,
) -> Driven:
    """Go on with an experiment, on its pinned code. One that has ended is given as it is."""
    with importing():
        from evalfleet_orchestrator.drive.connection import connect
        from evalfleet_orchestrator.drive.drivers import open_driver
        from evalfleet_orchestrator.drive.loop import take_over

    check_fleet(settings)
    with connect(settings, create=False) as registry:
        experiment = registry.experiment(reference, summary=False)
        if experiment["status"] == "running":
            _check_resumable(experiment)
            with open_driver(settings, registry, concurrency or experiment["concurrency"], watcher) as driver:
                identity = capped(driver.identity, max_cost_usd)
                drive_to_end(registry, take_over(registry, experiment, identity, watcher), driver, watcher)
        yield registry, registry.experiment(experiment["experiment_id"])


@contextmanager
def run_detached(settings: Settings, request: RunRequest, watcher: Watcher) -> Driven:
    """Start an experiment, and leave it to the standing fleet's orchestrators."""
    check_detachable(settings)
    with loading(request.target, request.selection) as loader:
        from evalfleet_orchestrator.drive.connection import connect

        submission = request.applied_to(loader.result())
        with connect(settings) as registry:
            experiment = submit(
                registry,
                gates.pinned(registry, submission, request.gates, watcher),
                loader.folder,
                capped(on_the_fleet(request.concurrency), request.max_cost_usd),
            )
            watcher.started(experiment)
            yield registry, experiment


@contextmanager
def resume_detached(
    settings: Settings,
    reference: str,
    concurrency: int | None,
    watcher: Watcher,
    max_cost_usd: float | None = None,
) -> Driven:
    """Hand an experiment to the standing fleet's orchestrators. One that has ended is given as it is."""
    from evalfleet_orchestrator.drive.connection import connect
    from evalfleet_orchestrator.drive.loop import take_over

    check_detachable(settings)
    with connect(settings) as registry:
        experiment = registry.experiment(reference, summary=False)
        if experiment["status"] == "running":
            _check_resumable(experiment)
            identity = capped(on_the_fleet(concurrency), max_cost_usd)
            watcher.started(take_over(registry, experiment, identity, watcher))
        yield registry, registry.experiment(experiment["experiment_id"])


def capped(identity: Takeover, max_cost_usd: float | None) -> Takeover:
    return {**identity, "max_cost_usd": max_cost_usd}


def drive_to_end(registry: "Registry", experiment: Experiment, driver: "Driver", watcher: Watcher) -> None:
    from evalfleet_orchestrator.drive.loop import drive

    experiment_id = experiment["experiment_id"]
    try:
        watcher.started(experiment)
        drive(registry, experiment_id, driver.identity["driver_id"], driver.publish, watcher)
    except KeyboardInterrupt:
        try:
            registry.pause(experiment_id, "Interrupted with Ctrl-C.")
        except RegistryError as error:
            if error.code != "experiment_frozen":
                raise


def _check_resumable(experiment: Experiment) -> None:
    if experiment["driver"] == "caller":
        raise InputError(
            "This experiment was started by Eval.run(), so its code is not stored. "
            f"Go on with it by calling run(resume={experiment['experiment_id']!r})."
        )


def check_detachable(settings: Settings) -> None:
    if not settings.registry_url:
        raise InputError(
            "--detach needs a standing fleet, or nothing would run the trials. Set EVALFLEET_REGISTRY_URL to "
            "an `evalfleet serve` that has an `evalfleet orchestrator` and an `evalfleet worker`."
        )


def check_fleet(settings: Settings) -> None:
    if settings.broker_url and not settings.registry_url:
        raise InputError(
            "EVALFLEET_BROKER_URL is set but EVALFLEET_REGISTRY_URL is not. "
            "Workers need the address of an `evalfleet serve`."
        )
