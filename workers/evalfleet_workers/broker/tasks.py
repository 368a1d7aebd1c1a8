"""The Celery tasks, and sending them. Each takes ids, calls the `Worker`, and is safe to run twice."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from celery import Celery, Task, chord

from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import Dispatch, TrialRef
from evalfleet_workers.broker.app import FINALIZER_QUEUE, ORDINARY, TRIAL_QUEUE, URGENT
from evalfleet_workers.job import Delivery

if TYPE_CHECKING:
    from evalfleet_workers.finalizer import ShardFaults
    from evalfleet_workers.worker import Worker

RUN_TRIAL = "evalfleet.run_trial"
_VERIFY_SHARD = "evalfleet.verify_shard"
_CONCLUDE = "evalfleet.conclude"


def register(app: Celery, worker: Worker) -> None:
    """Declare the tasks that this worker runs."""

    def run_trial(task: Task, experiment_id: str, case_id: str, trial: int) -> None:
        delivery = Delivery(task.request.id, TRIAL_QUEUE, task.request.get("published_ns"))
        named = TrialRef(experiment_id=experiment_id, case_id=case_id, trial=trial)
        worker.run_trial(named, delivery, task.request.get("followed_by"))

    def verify_shard(workspace_id: str, experiment_id: str, start: int, stop: int) -> ShardFaults:
        return worker.verify_shard(workspace_id, experiment_id, start, stop)

    def conclude(shards: list[ShardFaults], workspace_id: str, experiment_id: str) -> None:
        worker.conclude(workspace_id, experiment_id, shards)

    app.task(run_trial, name=RUN_TRIAL, bind=True, ignore_result=True, shared=False)
    app.task(verify_shard, name=_VERIFY_SHARD, shared=False)
    app.task(conclude, name=_CONCLUDE, ignore_result=True, shared=False)


def send(app: Celery, due: Dispatch) -> None:
    """Publish a task for each due trial, and the finalizer's chord if that is due."""
    workspace_id, experiment_id = due["experiment"]["workspace_id"], due["experiment"]["experiment_id"]
    headers = {"lang": "py", "task": RUN_TRIAL}
    if "followed_by" in due:
        headers["followed_by"] = due["followed_by"]
    with app.producer_or_acquire() as producer:
        producer.connection.ensure_connection(max_retries=0)
        with producer.batch():
            for case_id, trial, urgent in due["trials"]:
                task_id = f"{experiment_id}:{case_id}#{trial}"
                # Version 2 of Celery's documented message protocol. With `apply_async` here and Celery's
                # own strategy in the worker, a trivial case took about a quarter more CPU.
                producer.publish(
                    to_json([(experiment_id, case_id, trial), {}, {}]),
                    content_type="application/json",
                    headers={**headers, "id": task_id, "published_ns": time.time_ns()},
                    correlation_id=task_id,
                    routing_key=TRIAL_QUEUE,
                    priority=URGENT if urgent else ORDINARY,
                )
    if due["shards"]:
        ids = workspace_id, experiment_id
        shards = [
            app.signature(_VERIFY_SHARD, (*ids, *shard), queue=FINALIZER_QUEUE) for shard in due["shards"]
        ]
        chord(shards, app=app)(app.signature(_CONCLUDE, ids, queue=FINALIZER_QUEUE, ignore_result=True))
