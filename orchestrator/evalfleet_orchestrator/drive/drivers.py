"""Where a command's trials run: on the standing fleet, or on a worker embedded in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.client.registry import Registry
from evalfleet_core.model.experiments import Takeover
from evalfleet_core.model.working import DEFAULT_SLOTS
from evalfleet_orchestrator.drive.publisher import Publisher
from evalfleet_orchestrator.drive.watcher import Watcher
from evalfleet_orchestrator.start.submission import on_the_fleet
from evalfleet_workers.broker.app import create_app


class Driver(NamedTuple):
    identity: Takeover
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

    worker = Worker(registry, settings.home, concurrency or DEFAULT_SLOTS, standing=False)
    try:
        worker.leases.start()
        worker.consume(app)
        yield Driver({**identity, "driver": "embedded", "driver_id": worker.leases.id}, publisher)
    finally:
        worker.stop()
