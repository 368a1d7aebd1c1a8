"""Dispatch's look at an experiment's workers: acting on what `sickness` and `exclusions` decide."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, func, select

from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import Pause
from evalfleet_core.model.working import ORCHESTRATOR_PREFIX
from evalfleet_registry.store.db.database import later
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments import tally
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.health import exclusions, provisional, sickness
from evalfleet_registry.store.scheduling import lifecycle, sync
from evalfleet_registry.store.scheduling.policy import Clock, Worker
from evalfleet_registry.store.schema import leases, workers

_RUNNING = (
    select(leases.c.worker_id, func.count())
    .where(leases.c.experiment_key == bindparam("key"), leases.c.state == "leased")
    .group_by(leases.c.worker_id)
)
_HEARD_SINCE = select(workers.c.id, workers.c.seen_at).where(
    workers.c.standing, workers.c.seen_at > bindparam("since")
)


def review(conn: Connection, experiment: ExperimentRow, serving: Sequence[Worker], clock: Clock) -> bool:
    """Settle provisional failures, and stop an experiment that no worker can run. Say whether anything changed.

    The experiment is locked and running. One whose workers are all well costs no query.
    """
    ids = [worker.id for worker in serving]
    return _settle(conn, experiment, ids, clock) or _stop_if_none_can_run(conn, experiment, ids, clock)


def _settle(conn: Connection, experiment: ExperimentRow, serving: Sequence[str], clock: Clock) -> bool:
    health, before = experiment.health, to_json(experiment.health)
    if experiment.driver != "fleet":
        orders = sickness.accept_all(health)
    else:
        running = later(conn, _RUNNING, {"key": experiment.key})() if sickness.needs_running(health) else []
        # After an outage, a worker that has not been heard yet has not left.
        present = {*serving, *(() if clock.settled else health.get("records", ()))}
        situation = sickness.Situation(
            serving=sorted(present - exclusions.unable_to_load(health)),
            running={row[0]: row[1] for row in running},
            trials_left=experiment.trials_left,
            paused=experiment.paused is not None,
            now=clock.now,
            lease_s=clock.lease_s,
        )
        orders = sickness.review(health, situation)
    if to_json(health) == before:
        return False
    for number in orders.check:
        provisional.send_for_check(conn, experiment, number)
    if orders.run_again:
        offers = provisional.take(conn, experiment, orders.run_again)
        tally.add_superseded(experiment.tally, (sync.discarded(commit) for _, commit in offers))
        for lease, _ in offers:
            provisional.run_again(conn, experiment, lease)
    experiments.change(conn, experiment, health=health, tally=experiment.tally)
    if orders.store:
        offers = provisional.take(conn, experiment, orders.store)
        finished = [sync.new_result(offer, sync.trace_of(offer.commit), clock.now) for offer in offers]
        sync.store_results(conn, experiment, finished)
    return bool(orders.store or orders.check or orders.run_again)


def _stop_if_none_can_run(
    conn: Connection, experiment: ExperimentRow, serving: Sequence[str], clock: Clock
) -> bool:
    health, on_fleet = experiment.health, experiment.driver == "fleet"
    if experiment.paused is not None or not experiment.trials_left or (on_fleet and not clock.settled):
        return False
    if not exclusions.covers(health, serving):
        return False
    if on_fleet:
        heard = later(conn, _HEARD_SINCE, {"since": experiment.created_at})()
        able_at = [
            seen_at
            for worker_id, seen_at in heard
            if not (
                worker_id.startswith(ORCHESTRATOR_PREFIX) or exclusions.has_had_trouble(health, worker_id)
            )
        ]
        wait = exclusions.Wait(max(able_at, default=None), clock.now, clock.lease_s)
    stop = exclusions.if_none_can_run(health, serving, experiment.done, wait if on_fleet else None)
    if isinstance(stop, Pause):
        lifecycle.pause(conn, experiment, *stop)
    elif stop:
        lifecycle.fail(conn, experiment, stop)
    return stop is not None
