"""The one loop that starts, resumes and recovers an experiment: ask what is due, and pass it on."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from evalfleet_core.base.errors import ExperimentFailed, RegistryError, RegistryUnavailable
from evalfleet_core.base.ids import has_exited
from evalfleet_core.client import suites
from evalfleet_core.model.experiments import Dispatch, Experiment, Stall, Takeover
from evalfleet_core.model.working import FLEET_DRIVER_ID
from evalfleet_core.suites.model import Suite, names_a_suite

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_BUSY_WAIT_S = 0.15
_QUIET_WAIT_S = 0.25
_LONGEST_WAIT_S = 1.0
_STALL_GRACE_S = 4.0


class Stalls:
    """The stall that is worth a word: one that has lasted, which a worker's start or restart does not."""

    def __init__(self) -> None:
        self._since: float | None = None

    def lasting(self, stall: Stall | None, running: int, now: float) -> Stall | None:
        # A driver is there, whatever the registry has heard. Workers that are leaving still run their trials.
        if stall is None or stall["kind"] == "no_driver" or (stall["kind"] == "no_workers" and running):
            self._since = None
            return None
        self._since = now if self._since is None else self._since
        return stall if stall["kind"] == "no_registry" or now - self._since >= _STALL_GRACE_S else None


class Watcher:
    """A listener to an experiment's progress. This one ignores it all."""

    def started(self, experiment: Experiment) -> None:
        """Note that the experiment is stored, and about to be driven."""

    def suite_started(self, suite: Suite) -> None:
        """Note that a suite is stored, and about to be driven. Its experiments are not `started` one by one."""

    def advanced(self, experiment: Experiment, running: int, stall: Stall | None) -> None:
        """Note the experiment's state after a dispatch, or a try at one, which may be many times a second."""

    def drawing(self, batch: Experiment) -> None:
        """Note that fresh trials are being dispatched, which are not `advanced` as experiments of their own."""

    def notice(self, text: str) -> None:
        """Tell the user something that they should know, such as an outage."""


def drive(
    registry: Registry,
    driven_id: str,
    driver_id: str,
    publish: Callable[[Dispatch], str | None],
    watcher: Watcher,
    stop: threading.Event | None = None,
    probes: bool = False,
) -> None:
    """Return when the experiment has ended, or is paused with nothing running, or `stop` is set.

    Given a suite's id, it returns when that is true of all the suite's experiments.
    `publish` returns why the broker cannot be reached, which the registry is told so that `status` can say it.
    One that `probes` stays with an experiment that is paused for its provider, to send the trials that try it.
    """
    stop = stop or threading.Event()
    wait_s, outage, broker_error = 0.0, None, None
    last_sent, last_s = 0, 0.0
    going: list[Dispatch] = []
    asked_at = time.monotonic()

    def wait_out(error: RegistryError, failing_s: float) -> bool:
        nonlocal outage
        if not isinstance(error, RegistryUnavailable) or stop.is_set():
            return False
        if registry.retry(error, failing_s):  # Too brief to mention.
            return True
        if error.code == "disk_full" and driver_id != FLEET_DRIVER_ID:
            # Not even a pause can be stored. Only a standing fleet is worth keeping up meanwhile.
            stopped = f"{error} Stored results are kept, and {driven_id} can then be resumed."
            raise ExperimentFailed(stopped, driven_id) from None
        if error.status != outage:
            watcher.notice(f"{str(error).rstrip('.')}. The run goes on when it is back.")
        outage = error.status
        for due in going:
            watcher.advanced(due["experiment"], due["running"], Stall(kind="no_registry", message=str(error)))
        return True

    def take_due() -> list[Dispatch]:
        if not names_a_suite(driven_id):
            due = patient.dispatch(driven_id, driver_id, wait_s, broker_error)
            return [due, *due.get("fresh", ())]
        watched = [due["experiment"]["experiment_id"] for due in going]
        return suites.dispatch(patient, driven_id, driver_id, wait_s, broker_error, watched)

    def stays(due: Dispatch) -> bool:
        return due["experiment"]["paused"] is None or (
            probes and due["experiment"]["pause_kind"] == "provider"
        )

    patient = registry.using(retry=wait_out)
    while not stop.is_set():
        try:
            dues = take_due()
        except RegistryUnavailable:  # `stop` was set during an outage.
            return
        except RegistryError as error:
            if error.code == "taken_over":
                raise ExperimentFailed(str(error), driven_id) from None
            raise
        if outage is not None:
            watcher.notice("The registry is back.")
        outage = None
        for due in dues:
            broker_error = publish(due)
            if "fresh" in (due["experiment"]["plan"] or {}):
                watcher.drawing(due["experiment"])
            else:
                watcher.advanced(due["experiment"], *_with_fresh_trials(due, dues))
        going = [
            due for due in dues if due["experiment"]["status"] == "running" and (stays(due) or due["running"])
        ]
        if not going:
            return
        sent, spare = sum(len(due["trials"]) for due in going), max(due["spare"] for due in going)
        now, running = time.monotonic(), sum(due["running"] for due in going if stays(due))
        since_s = now - asked_at
        if sent:  # Trials often end in waves, so the last interval alone would overstate their pace.
            wait_s = next_wait_s(sent + last_sent, spare, running, since_s + last_s)
        else:
            wait_s = next_wait_s(0, spare, running, since_s)
        asked_at, last_sent, last_s = now, sent, since_s


def _with_fresh_trials(due: Dispatch, dues: list[Dispatch]) -> tuple[int, Stall | None]:
    """Return how many trials an experiment has running, and what stalls it, with those that it waits for."""
    own = [due, *(one for one in dues if one["experiment"]["experiment_id"] in due.get("waiting_for", ()))]
    return sum(one["running"] for one in own), next((one["stall"] for one in own if one["stall"]), None)


def next_wait_s(sent: int, spare: int, running: int, since_s: float) -> float:
    """Return how long to wait at most: until half the spare trials are used, at the recent pace.

    Results end the wait early, where they reach the same process of the registry.
    """
    if sent:
        return min(max(_BUSY_WAIT_S, since_s * spare / 2 / sent), _LONGEST_WAIT_S)
    return min(max(_QUIET_WAIT_S, 2 * since_s), _LONGEST_WAIT_S) if running else _QUIET_WAIT_S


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
