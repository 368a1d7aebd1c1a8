"""`evalfleet orchestrator`: drives every running experiment and suite of the standing fleet, each on its own thread.

It keeps nothing that the registry does not have, so any number may run, and any may be killed.
"""

import logging
import signal
import threading
import time

from celery import Celery

from evalfleet_core.base.errors import EvalfleetError, InputError, RegistryError, RegistryUnavailable
from evalfleet_core.base.ids import new_worker_id
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.version import __version__
from evalfleet_core.client.registry import Registry
from evalfleet_core.model.experiments import Experiment, Stall
from evalfleet_core.model.working import BEATS_PER_LEASE, FLEET_DRIVER_ID, ORCHESTRATOR_PREFIX, WIRE_VERSION
from evalfleet_core.suites.model import names_a_suite
from evalfleet_core.wording import STALLS, halts
from evalfleet_orchestrator.drive.drivers import Publisher
from evalfleet_orchestrator.drive.loop import Stalls, Watcher, drive
from evalfleet_workers.broker.app import create_app
from evalfleet_workers.broker.probe import broker_error

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.5
_RETRY_AFTER_S = 5.0
_STOP_WAIT_S = 3.0
"""How long a stop waits for what was dispatched to be published. What misses it becomes due again."""
_PROGRESS_EVERY_S = 60.0


def orchestrate(settings: Settings) -> None:
    """Drive until SIGTERM or SIGINT, and leave the experiments running for the next orchestrator."""
    if not (settings.broker_url and settings.registry_url):
        raise InputError("An orchestrator needs EVALFLEET_BROKER_URL and EVALFLEET_REGISTRY_URL.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    registry = Registry(settings.registry_url, settings.api_key).using(patience_s=0)
    app = create_app(settings.broker_url)
    broker_error(app)  # It refuses a cluster. A Redis that is away is waited for.
    orchestrator = _Orchestrator(registry, app)
    try:
        orchestrator.run()
    except KeyboardInterrupt:
        log.info("Stopping. The experiments go on under any other orchestrator, or the next.")
    finally:
        orchestrator.stop()


class _Orchestrator:
    """The loop that looks for the fleet's running experiments, and gives each a thread."""

    def __init__(self, registry: Registry, app: Celery) -> None:
        self._id = ORCHESTRATOR_PREFIX + new_worker_id()
        self._registry = registry
        self._app = app
        self._threads: dict[str, threading.Thread] = {}
        self._stop = threading.Event()
        self._next_beat = 0.0

    def run(self) -> None:
        """Run for ever, unless the registry itself refuses this process, as it does a wrong key."""
        reachable = None
        while True:
            try:
                self._beat()
                wanted = self._registry.fleet_experiments()
            except RegistryError as error:
                if not isinstance(error, RegistryUnavailable):
                    raise
                if reachable is not False:
                    log.warning("%s Waiting for it.", error)
                reachable = False
            else:
                if not reachable:
                    log.info("Ready, as %s.", self._id)
                reachable = True
                self._adopt(wanted)
            time.sleep(_LOOK_EVERY_S)

    def stop(self) -> None:
        self._stop.set()
        deadline = time.monotonic() + _STOP_WAIT_S
        for thread in self._threads.values():
            thread.join(max(0, deadline - time.monotonic()))

    def _beat(self) -> None:
        if time.monotonic() < self._next_beat:
            return
        renewal = self._registry.heartbeat(
            {
                "worker_id": self._id,
                "wire_version": WIRE_VERSION,
                "version": __version__,
                "standing": False,
                "slots": 0,
                "idle_slots": 0,
                "trace_ids": [],
                "finalizing": [],
            }
        )
        self._next_beat = time.monotonic() + renewal["lease_s"] / BEATS_PER_LEASE

    def _adopt(self, wanted: list[tuple[str, str]]) -> None:
        self._threads = {key: thread for key, thread in self._threads.items() if thread.is_alive()}
        for workspace_id, driven_id in wanted:
            if driven_id not in self._threads:
                thread = threading.Thread(target=self._drive, args=(workspace_id, driven_id), daemon=True)
                thread.start()
                self._threads[driven_id] = thread

    def _drive(self, workspace_id: str, driven_id: str) -> None:
        watcher = _SuiteLogWatcher(driven_id) if names_a_suite(driven_id) else _LogWatcher(driven_id)
        registry = self._registry.using(workspace_id=workspace_id, patience_s=3)
        try:
            publisher = Publisher(self._app)
            drive(registry, driven_id, FLEET_DRIVER_ID, publisher.publish, watcher, self._stop, probes=True)
        except Exception as error:
            unexpected = not isinstance(error, EvalfleetError)
            watcher.log.error("Cannot drive the experiment for now: %s", error, exc_info=unexpected)
            self._stop.wait(_RETRY_AFTER_S)


class _LogWatcher(Watcher):
    """A watcher that logs each change of an experiment's state, and its progress once a minute."""

    def __init__(self, experiment_id: str) -> None:
        self.log = logging.LoggerAdapter(log, {"experiment_id": experiment_id})
        self._state = ""
        self._stalls = Stalls()
        self._logged_at = time.monotonic()

    def advanced(self, experiment: Experiment, running: int, stall: Stall | None) -> None:
        now = time.monotonic()
        stall = self._stalls.lasting(stall, running, now)
        level, state = logging.INFO, experiment["status"].capitalize()
        if failure := experiment["failure"]:
            level, state = logging.WARNING, f"Failed: {failure['reason']}"
        elif experiment["paused"] is not None:
            state = f"Paused: {experiment['paused']}"
        elif stall and not halts(stall):
            state = STALLS[stall["kind"]].capitalize()
        elif stall:
            level, state = logging.WARNING, stall["message"]
        if state != self._state or now - self._logged_at >= _PROGRESS_EVERY_S:
            self._state, self._logged_at = state, now
            done, total = experiment["progress"]["done"], experiment["progress"]["total"]
            self.log.log(
                level, "%s, %d of %d trials done. %s.", experiment["name"], done, total, state.rstrip(".")
            )

    def notice(self, text: str) -> None:
        self.log.warning("%s", text)


class _SuiteLogWatcher(_LogWatcher):
    """A watcher that logs each of a suite's experiments under its own id."""

    def __init__(self, suite_id: str) -> None:
        super().__init__(suite_id)
        self._each: dict[str, _LogWatcher] = {}

    def advanced(self, experiment: Experiment, running: int, stall: Stall | None) -> None:
        if (experiment_id := experiment["experiment_id"]) not in self._each:
            self._each[experiment_id] = _LogWatcher(experiment_id)
        self._each[experiment_id].advanced(experiment, running, stall)
