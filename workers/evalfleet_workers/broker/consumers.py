"""Taking tasks from the broker, on threads of the worker's process.

This module and `in_memory` lean on Celery's internals, which is why its version is capped.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Celery, Task
from celery.app.trace import trace_task
from celery.backends.base import DisabledBackend
from celery.worker import WorkController
from celery.worker.consumer import Consumer

from evalfleet_workers.broker import tasks
from evalfleet_workers.broker.app import FINALIZER_QUEUE, TRIAL_QUEUE
from evalfleet_workers.worker import Worker

log = logging.getLogger(__name__)

_RECONNECT_S = 1
_RECENT_TASKS = 16
_SHORT_S = 1


class _PromptConsumer(Consumer):  # type: ignore[misc]
    """A consumer that reconnects every second. Celery's own backs off to 30 s, and logs an error each time."""

    def ensure_connected(self, conn: Any) -> Any:
        errors = 0

        def note(error: Exception, interval: float) -> None:
            nonlocal errors
            if not errors:
                log.warning("Cannot reach the broker, so no new trial starts until it is back: %s", error)
            errors += 1

        conn.ensure_connection(note, interval_start=_RECONNECT_S, interval_step=0, interval_max=_RECONNECT_S)
        # Or else a lost connection would try to put every running trial's task back in the queue.
        conn.default_channel.do_restore = False
        if errors:
            log.warning("The broker is back.")
        return conn


class Consumers:
    """A worker's two consumers: Celery's threads pool for trials, and a thread for the finalizer's tasks.

    The finalizer has its own so that a full pool cannot starve it.
    """

    def __init__(self, app: Celery, worker: Worker) -> None:
        tasks.register(app, worker)
        app.tasks[tasks.RUN_TRIAL].start_strategy = partial(_straight_to_the_pool, app.tasks[tasks.RUN_TRIAL])
        self._app = app
        self._stopped = False
        self._controller = WorkController(
            app=app,
            hostname=f"evalfleet@{worker.leases.id}",
            consumer_cls=_PromptConsumer,
            pool_cls="threads",
            concurrency=worker.slots,
            queues=[TRIAL_QUEUE],
            without_heartbeat=True,
            without_mingle=True,
            without_gossip=True,
        )
        self._threads = [_start(self._controller.start), _start(self._consume_finalizer_tasks)]

    @property
    def alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def close(self) -> None:
        """Take no more tasks. Those that are running go on."""
        self._stopped = True
        consumer = self._controller.consumer
        if consumer.task_consumer:
            consumer.call_soon(consumer.cancel_task_queue, TRIAL_QUEUE)

    def _consume_finalizer_tasks(self) -> None:
        while not self._stopped:
            try:
                with self._app.connection_for_read() as connection:
                    connection.ensure_connection(max_retries=0)
                    with connection.SimpleQueue(
                        self._app.amqp.queues[FINALIZER_QUEUE], no_ack=True, accept=["json"]
                    ) as queue:
                        while not self._stopped:
                            self._run_next(queue)
            except Exception as error:
                log.debug("Reconnecting to the finalizer's queue: %s", error)
                time.sleep(_RECONNECT_S)

    def _run_next(self, queue: Any) -> None:
        try:
            message = queue.get(timeout=1)
        except queue.Empty:
            return
        _execute(self._app, message)


class Lookahead:
    """A rule for when a task is acknowledged, which is when Redis may hand the worker another.

    That is usually at its end, so that a worker takes no more tasks than it has slots and leaves the rest for others.
    While tasks are short, an eighth of them are acknowledged at their start, and a slot that comes free finds its
    next task waiting. Long ones would gain little, and a task could wait out one of them while another worker idled.
    """

    def __init__(self, slots: int) -> None:
        self._spares = threading.Semaphore(slots // 8)
        self._took_s = deque([math.inf] * _RECENT_TASKS, _RECENT_TASKS)

    def run(self, task: Callable[[], None], acknowledge: Callable[[], None]) -> None:
        early = max(self._took_s.copy()) < _SHORT_S and self._spares.acquire(blocking=False)
        if early:
            acknowledge()
        started = time.monotonic()
        try:
            task()
        finally:
            self._took_s.append(time.monotonic() - started)
            (self._spares.release if early else acknowledge)()


def _straight_to_the_pool(task: Task, app: Celery, consumer: Consumer) -> Callable[..., None]:
    """Return what receives a trial's task. Celery's own strategy also keeps books that leases replace."""
    # It stores no result. Each of the pool's threads would make a backend, and scan every package to find it.
    task.backend = DisabledBackend(app)
    lookahead = Lookahead(consumer.pool.limit)

    def run(message: Any) -> None:
        try:
            _execute(app, message)
        except Exception:
            log.exception("Cannot read a task that the broker delivered.")

    def receive(message: Any, body: None, acknowledge: Callable[..., None], *_: object) -> None:
        consumer.pool.executor.submit(
            lookahead.run, partial(run, message), partial(acknowledge, log, consumer.connection_errors)
        )

    return receive


def _execute(app: Celery, message: Any) -> None:
    args, kwargs, embedded = message.payload
    request = {**message.headers, **embedded, "delivery_info": message.delivery_info}
    trace_task(app.tasks[request["task"]], request["id"], args, kwargs, request, app=app)


def _start(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="evalfleet-consumer", daemon=True)
    thread.start()
    return thread
