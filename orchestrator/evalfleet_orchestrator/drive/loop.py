"""The one loop that starts, resumes and recovers an experiment: ask what is due, and pass it on."""

import threading
import time
from collections.abc import Callable

from evalfleet_core.base.errors import ExperimentFailed, RegistryError, RegistryUnavailable
from evalfleet_core.base.ids import has_exited
from evalfleet_core.client.registry import Registry
from evalfleet_core.model.experiments import Dispatch, Experiment, Takeover
from evalfleet_core.model.working import FLEET_DRIVER_ID, LEASE_S
from evalfleet_orchestrator.drive.watcher import Watcher
from evalfleet_orchestrator.start.submission import copy_from_source

_BUSY_WAIT_S = 0.15
_QUIET_WAIT_S = 0.25


def drive(
    registry: Registry,
    experiment_id: str,
    driver_id: str,
    publish: Callable[[Dispatch], None],
    watcher: Watcher,
    stop: threading.Event | None = None,
) -> None:
    """Return when the experiment has ended, or is paused with nothing running, or `stop` is set."""
    stop = stop or threading.Event()
    wait_s, outage = 0.0, None
    while not stop.is_set():
        try:
            due = registry.dispatch(experiment_id, driver_id, wait_s)
        except RegistryUnavailable as error:
            if error.code == "disk_full" and driver_id != FLEET_DRIVER_ID:
                # Not even a pause can be stored. Only a standing fleet is worth keeping up meanwhile.
                stopped = f"{error} Stored results are kept, and {experiment_id} can then be resumed."
                raise ExperimentFailed(stopped, experiment_id) from None
            if error.status != outage:
                watcher.notice(f"{str(error).rstrip('.')}. The run goes on when it is back.")
            outage = error.status
            stop.wait(0.5)
            continue
        except RegistryError as error:
            if error.code == "taken_over":
                raise ExperimentFailed(str(error), experiment_id) from None
            raise
        if outage is not None:
            watcher.notice("The registry is back.")
        outage = None
        publish(due)
        experiment = due["experiment"]
        watcher.advanced(experiment, due["running"], due["workers"])
        if experiment["status"] != "running" or (experiment["paused"] is not None and not due["running"]):
            return
        wait_s = _BUSY_WAIT_S if due["trials"] else _QUIET_WAIT_S


def take_over(registry: Registry, experiment: Experiment, driver: Takeover, watcher: Watcher) -> Experiment:
    """Become the experiment's driver, once its last one is known to be dead or has been silent for a lease."""
    if not experiment["sealed"] and "source" in (experiment["plan"] or {}):
        copy_from_source(registry, experiment["experiment_id"])
    previous = experiment["driver_id"] or ""
    deadline = time.monotonic() + LEASE_S + 1
    told = False
    while True:
        try:
            takeover: Takeover = {**driver, "dead_driver_id": previous if has_exited(previous) else None}
            return registry.resume(experiment["experiment_id"], takeover)
        except RegistryError as error:
            if error.code != "driver_alive" or time.monotonic() > deadline:
                raise
            if not told:
                watcher.notice(f"{error} Waiting up to {LEASE_S:g} s to see whether it has died.")
            told = True
            time.sleep(0.25)
