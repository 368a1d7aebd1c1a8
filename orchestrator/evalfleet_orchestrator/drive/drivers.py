"""Turning what is due into Celery tasks."""

from collections.abc import Callable

from celery import Celery, chord
from kombu.exceptions import KombuError

from evalfleet_core.base.errors import EvalfleetError
from evalfleet_core.model.experiments import Dispatch
from evalfleet_workers.broker import tasks
from evalfleet_workers.broker.app import ORDINARY, URGENT


def _broker_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """Called only once something is raised, so that an embedded run never imports redis."""
    from redis.exceptions import RedisError

    # Celery's result backend raises a bare RuntimeError when it gives up reconnecting.
    return KombuError, RedisError, OSError, RuntimeError, *others


class Publisher:
    """What cannot be published is dropped: the registry sees that nobody claimed it, and makes it due again."""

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

    def __call__(self, due: Dispatch) -> None:
        if not (due["trials"] or due["shards"]):
            return
        try:
            self._publish(due)
        except _broker_errors() as error:
            if not self._away:
                self._notice(f"Cannot reach the broker, and the run goes on when it is back: {error}")
            self._away = True
        else:
            if self._away:
                self._notice("The broker is back.")
            self._away = False

    def _publish(self, due: Dispatch) -> None:
        workspace_id, experiment_id = due["experiment"]["workspace_id"], due["experiment"]["experiment_id"]
        with self._app.producer_or_acquire() as producer:
            producer.connection.ensure_connection(max_retries=0)
            with producer.batch():
                for case_id, trial, urgent in due["trials"]:
                    tasks.send_trial(producer, experiment_id, case_id, trial, URGENT if urgent else ORDINARY)
        if due["shards"]:
            shards = [tasks.verify_shard.s(workspace_id, experiment_id, *shard) for shard in due["shards"]]
            chord(shards, app=self._app)(tasks.conclude.s(workspace_id, experiment_id))
