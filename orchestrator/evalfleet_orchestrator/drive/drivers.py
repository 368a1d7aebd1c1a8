"""Where a command's trials run, on the standing fleet or on an embedded worker, and sending them there."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from celery import Celery
from kombu.exceptions import KombuError

from evalfleet_core.base.errors import EvalfleetError
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.client.registry import Registry
from evalfleet_core.model.experiments import Dispatch, Takeover
from evalfleet_core.model.working import DEFAULT_SLOTS, FLEET_DRIVER_ID
from evalfleet_orchestrator.drive.loop import Watcher
from evalfleet_workers.broker import tasks
from evalfleet_workers.broker.app import create_app
from evalfleet_workers.broker.probe import brief, broker_error

_START_PATIENCE_S = 1.5


class Driver(NamedTuple):
    """Who dispatches an experiment, and how its tasks are published. A detached command publishes none."""

    identity: Takeover
    publish: Callable[[Dispatch], str | None] | None


@contextmanager
def open_driver(
    settings: Settings, registry: Registry, concurrency: int | None, detach: bool, watcher: Watcher
) -> Iterator[Driver]:
    """Drive for the standing fleet, or with no broker for a worker that runs in this process."""
    fleet = Takeover(driver="fleet", driver_id=FLEET_DRIVER_ID, concurrency=concurrency, dead_driver_id=None)
    if detach:
        yield Driver(fleet, None)
        return
    app = create_app(settings.broker_url)
    publisher = Publisher(app)
    if settings.broker_url:
        publisher.check_broker()
        yield Driver(fleet, publisher.publish)
        return
    with importing():
        from evalfleet_workers.broker.consumers import Consumers
        from evalfleet_workers.worker import Worker

    with closing(Worker(registry, settings.home, concurrency or DEFAULT_SLOTS, standing=False)) as worker:
        worker.leases.start()
        with closing(Consumers(app, worker)):
            yield Driver({**fleet, "driver": "embedded", "driver_id": worker.leases.id}, publisher.publish)


def _broker_errors() -> tuple[type[Exception], ...]:
    """Return what an absent broker raises. It is called on an error, so an embedded run never imports redis."""
    from redis.exceptions import RedisError

    # Celery's result backend raises a bare RuntimeError when it gives up reconnecting.
    return KombuError, RedisError, OSError, RuntimeError


class Publisher:
    """A sender of due trials and finalizers to the broker.

    What cannot be published is dropped: the registry sees that nobody claimed it, and makes it due again.
    """

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._error: str | None = None

    def check_broker(self) -> None:
        deadline = time.monotonic() + _START_PATIENCE_S
        while (error := broker_error(self._app)) and time.monotonic() < deadline:
            time.sleep(_START_PATIENCE_S / 4)
        if error:
            raise EvalfleetError(f"Cannot reach the broker that EVALFLEET_BROKER_URL names: {error}")

    def publish(self, due: Dispatch) -> str | None:
        """Send what is due, and return why the broker cannot be reached, if it cannot."""
        if due["trials"] or due["shards"]:
            try:
                tasks.send(self._app, due)
                self._error = None
            except _broker_errors() as error:
                self._error = brief(error)
        elif self._error:
            self._error = broker_error(self._app)
        return self._error
