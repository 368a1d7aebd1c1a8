"""`evalfleet worker`: a worker that serves the fleet until it is told to stop."""

import logging
import signal
import time
from contextlib import closing

from evalfleet_core.base.errors import EvalfleetError, InputError, RegistryError, RegistryUnavailable
from evalfleet_core.base.settings import Settings
from evalfleet_core.client.registry import Registry, Retry
from evalfleet_workers.broker.app import create_app
from evalfleet_workers.broker.consumers import Consumers
from evalfleet_workers.broker.probe import broker_error
from evalfleet_workers.worker import Worker

log = logging.getLogger(__name__)

_PROBE_EVERY_S = 0.5


def work(settings: Settings, slots: int, grace_s: float = 25, memory_mb: int | None = None) -> None:
    """Run trials until SIGTERM or SIGINT, then drain for up to `grace_s`. A second signal ends the wait."""
    if not (settings.broker_url and settings.registry_url):
        raise InputError("A worker needs EVALFLEET_BROKER_URL and EVALFLEET_REGISTRY_URL.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app = create_app(settings.broker_url)
    broker_error(app)  # It refuses a cluster before the worker has offered its slots.
    registry = Registry(settings.registry_url, settings.api_key)
    worker = Worker(registry, settings.home, slots, standing=True, memory_mb=memory_mb)
    try:
        worker.leases.start(retry=_wait_for_registry())
        with closing(Consumers(app, worker)) as consumers:
            log.info("Worker %s is ready, with %d slots.", worker.leases.id, slots)
            while consumers.alive and worker.leases.refusal is None:
                worker.leases.note_broker(broker_error(app))
                time.sleep(_PROBE_EVERY_S)
        raise worker.leases.refusal or EvalfleetError("The worker stopped taking tasks from the broker.")
    except KeyboardInterrupt:
        log.info("Stopping. %d running trials have %g s to finish.", worker.leases.running, grace_s)
    finally:
        try:
            worker.close(grace_s)
        except KeyboardInterrupt:
            log.info("Handed back the trials that were still running.")


def _wait_for_registry() -> Retry:
    warned = False

    def wait_out(error: RegistryError, failing_s: float) -> bool:
        nonlocal warned
        if isinstance(error, RegistryUnavailable) and not warned:
            log.warning("%s. Waiting for it.", str(error).rstrip("."))
            warned = True
        return isinstance(error, RegistryUnavailable)

    return wait_out
