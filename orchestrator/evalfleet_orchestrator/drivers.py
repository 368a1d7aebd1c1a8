"""Where a command's trials run: on the standing fleet, or on a worker embedded in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from evalfleet import _wire as wire
from evalfleet._client import Registry
from evalfleet._settings import Settings
from evalfleet._startup import importing
from evalfleet_orchestrator.publisher import Publisher
from evalfleet_orchestrator.submission import on_the_fleet
from evalfleet_orchestrator.watcher import Watcher
from evalfleet_workers.celery_app import create_app


class Driver(NamedTuple):
    identity: wire.Takeover
    publish: Publisher


@contextmanager
def open_driver(
    settings: Settings, registry: Registry, concurrency: int | None, watcher: Watcher
) -> Iterator[Driver]:
    app = create_app(settings.broker_url)
    publisher = Publisher(app, watcher.notice)
    identity = on_the_fleet(concurrency)
    if settings.broker_url:
        publisher.check_broker()
        yield Driver(identity, publisher)
        return
    with importing():
        from evalfleet_workers.worker import Worker

    worker = Worker(registry, settings.home, concurrency or wire.DEFAULT_SLOTS, standing=False)
    try:
        worker.leases.start()
        worker.consume(app)
        yield Driver({**identity, "driver": "embedded", "driver_id": worker.leases.id}, publisher)
    finally:
        worker.stop()
