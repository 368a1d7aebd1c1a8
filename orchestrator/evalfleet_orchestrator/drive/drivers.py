"""Where a command's trials run, on the standing fleet or on an embedded worker, and sending them there."""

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


class Driver(NamedTuple):
    """Who dispatches an experiment, and how its tasks are published. A detached command publishes none."""

    identity: Takeover
    publish: Callable[[Dispatch], None] | None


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
    publisher = Publisher(app, watcher.notice)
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


def _broker_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """Return what an absent broker raises. It is called on an error, so an embedded run never imports redis."""
    from redis.exceptions import RedisError

    # Celery's result backend raises a bare RuntimeError when it gives up reconnecting.
    return KombuError, RedisError, OSError, RuntimeError, *others


class Publisher:
    """A sender of due trials and finalizers to the broker.

    What cannot be published is dropped: the registry sees that nobody claimed it, and makes it due again.
    """

    def __init__(self, app: Celery, notice: Callable[[str], None]) -> None:
        self._app = app
        self._notice = notice
        self._away = False

    def check_broker(self) -> None:
        try:
            with self._app.connection_for_write() as connection:
                connection.ensure_connection(max_retries=2, interval_start=0.5, interval_step=0.5)
        except _broker_errors(ValueError) as error:
            raise EvalfleetError(
                f"Cannot reach the broker that EVALFLEET_BROKER_URL names: {error}"
            ) from None

    def publish(self, due: Dispatch) -> None:
        if not (due["trials"] or due["shards"]):
            return
        try:
            tasks.send(self._app, due)
        except _broker_errors() as error:
            if not self._away:
                self._notice(f"Cannot reach the broker, and the run goes on when it is back: {error}")
            self._away = True
        else:
            if self._away:
                self._notice("The broker is back.")
            self._away = False
