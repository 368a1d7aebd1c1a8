"""The Celery tasks. Each takes ids, calls the process's `Worker`, and is safe to run twice."""

from typing import Any, cast

from celery import Task, shared_task
from opentelemetry import trace

from evalfleet_core.base.values import to_json
from evalfleet_workers.broker.app import FINALIZER_QUEUE, TRIAL_QUEUE
from evalfleet_workers.finalizer import ShardFaults
from evalfleet_workers.tracing.recording import link_to

_RUN_TRIAL = "evalfleet.run_trial"


def _run_trial(task: Task, experiment_id: str, case_id: str, trial: int) -> None:
    link = link_to(trace.get_current_span().get_span_context())
    task.app.fleet_worker.run_trial(
        {"experiment_id": experiment_id, "case_id": case_id, "trial": trial}, link
    )


def _verify_shard(task: Task, workspace_id: str, experiment_id: str, start: int, stop: int) -> ShardFaults:
    return cast(ShardFaults, task.app.fleet_worker.verify_shard(workspace_id, experiment_id, start, stop))


def _conclude(task: Task, shards: list[ShardFaults], workspace_id: str, experiment_id: str) -> None:
    task.app.fleet_worker.conclude(workspace_id, experiment_id, shards)


run_trial: Any = shared_task(
    _run_trial,
    name=_RUN_TRIAL,
    bind=True,
    ignore_result=True,
    Strategy="evalfleet_workers.broker.consumers:straight_to_the_pool",
)
verify_shard: Any = shared_task(
    _verify_shard, name="evalfleet.verify_shard", bind=True, queue=FINALIZER_QUEUE
)
conclude: Any = shared_task(
    _conclude, name="evalfleet.conclude", bind=True, queue=FINALIZER_QUEUE, ignore_result=True
)


def send_trial(producer: Any, experiment_id: str, case_id: str, trial: int, priority: int) -> None:
    """Publish `run_trial` in version 2 of Celery's message protocol.

    `apply_async` costs five times as much, on routing and options that a trial never has.
    """
    task_id = f"{experiment_id}:{case_id}#{trial}"
    producer.publish(
        to_json([(experiment_id, case_id, trial), {}, {}]),
        content_type="application/json",
        headers={"lang": "py", "task": _RUN_TRIAL, "id": task_id},
        correlation_id=task_id,
        routing_key=TRIAL_QUEUE,
        priority=priority,
    )
