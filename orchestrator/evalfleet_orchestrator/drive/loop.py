"""The one loop that starts, resumes and recovers an experiment: ask what is due, and pass it on."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from evalfleet_core.base.errors import ExperimentFailed, RegistryError, RegistryUnavailable
from evalfleet_core.base.ids import has_exited
from evalfleet_core.model.experiments import Dispatch, Experiment, Takeover
from evalfleet_core.model.working import FLEET_DRIVER_ID

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_BUSY_WAIT_S = 0.15
_QUIET_WAIT_S = 0.25


class Watcher:
    """A listener to an experiment's progress. This one ignores it all."""

    def started(self, experiment: Experiment) -> None:
        """Note that the experiment is stored, and about to be driven."""

    def advanced(self, experiment: Experiment, running: int, workers: int) -> None:
        """Note the experiment's state after a dispatch, which may be many times a second."""

    def notice(self, text: str) -> None:
        """Tell the user something that they should know, such as an outage."""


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

    def wait_out(error: RegistryError, failing_s: float) -> bool:
        nonlocal outage
        if not isinstance(error, RegistryUnavailable) or stop.is_set():
            return False
        if registry.retry(error, failing_s):  # Too brief to mention.
            return True
        if error.code == "disk_full" and driver_id != FLEET_DRIVER_ID:
            # Not even a pause can be stored. Only a standing fleet is worth keeping up meanwhile.
            stopped = f"{error} Stored results are kept, and {experiment_id} can then be resumed."
            raise ExperimentFailed(stopped, experiment_id) from None
        if error.status != outage:
            watcher.notice(f"{str(error).rstrip('.')}. The run goes on when it is back.")
        outage = error.status
        return True

    patient = registry.using(retry=wait_out)
    while not stop.is_set():
        try:
            due = patient.dispatch(experiment_id, driver_id, wait_s)
        except RegistryUnavailable:  # `stop` was set during an outage.
            return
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
    experiment_id, previous = experiment["experiment_id"], experiment["driver_id"] or ""
    if not experiment["sealed"] and "source" in (experiment["plan"] or {}):
        registry.copy_from_source(experiment_id)
    takeover: Takeover = {**driver, "dead_driver_id": previous if has_exited(previous) else None}
    try:
        return registry.resume(experiment_id, takeover)
    except RegistryError as refusal:
        if refusal.code != "driver_alive":
            raise
        lease_s = registry.status()["lease_s"]
        watcher.notice(f"{refusal} Waiting up to {lease_s:g} s to see whether it has died.")
    waiting = registry.using(
        retry=lambda error, failing_s: (
            failing_s < lease_s + 1 if error.code == "driver_alive" else registry.retry(error, failing_s)
        )
    )
    return waiting.resume(experiment_id, takeover)
