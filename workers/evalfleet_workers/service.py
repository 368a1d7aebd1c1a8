"""`evalfleet worker`: a worker that serves the fleet until it is told to stop."""

import logging
import signal
import time

from evalfleet_core.base.errors import EvalfleetError, InputError, RegistryUnavailable
from evalfleet_core.base.settings import Settings
from evalfleet_core.client.registry import Registry
from evalfleet_workers.broker.app import create_app
from evalfleet_workers.worker import Worker

log = logging.getLogger(__name__)


def work(settings: Settings, slots: int, grace_s: float = 25, memory_mb: int | None = None) -> None:
    """SIGTERM or SIGINT drains the worker for up to `grace_s`, and a second signal ends the wait."""
    if not (settings.broker_url and settings.registry_url):
        raise InputError("A worker needs EVALFLEET_BROKER_URL and EVALFLEET_REGISTRY_URL.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    registry = Registry(settings.registry_url, settings.api_key)
    worker = Worker(registry, settings.home, slots, standing=True, memory_mb=memory_mb)
    try:
        _report_for_work(worker)
        consumers = worker.consume(create_app(settings.broker_url))
        log.info("Worker %s is ready, with %d slots.", worker.leases.id, slots)
        while consumers.alive and worker.leases.refusal is None:
            time.sleep(0.2)
        raise worker.leases.refusal or EvalfleetError("The worker stopped taking tasks from the broker.")
    except KeyboardInterrupt:
        log.info("Stopping. %d running trials have %g s to finish.", worker.leases.running, grace_s)
    finally:
        try:
            worker.stop(grace_s)
        except KeyboardInterrupt:
            log.info("Handed back the trials that were still running.")


def _report_for_work(worker: Worker) -> None:
    warned = False
    while True:
        try:
            return worker.leases.start()
        except RegistryUnavailable as error:
            if not warned:
                log.warning("%s. Waiting for it.", str(error).rstrip("."))
            warned = True
            time.sleep(0.5)
