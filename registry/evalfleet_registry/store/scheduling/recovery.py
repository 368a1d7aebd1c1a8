"""Making trials due again when a worker or the broker has lost them."""

import json
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, select, update

from evalfleet_core.base.ids import new_span_id
from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Evidence, Measurements
from evalfleet_core.model.working import BEATS_PER_LEASE, MAX_ATTEMPTS, Commit
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.usage import no_usage
from evalfleet_registry.store.db.database import lease_s
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import commits, disk, lifecycle
from evalfleet_registry.store.schema import leases, load_failures, workers

_DELIVERY_LEASES = 1.5 / BEATS_PER_LEASE
"""A task that the broker still has reaches an idle worker well within this."""

_OWN = leases.c.experiment_key == bindparam("key")
_MAKE_DUE = update(leases).where(_OWN).values(state="due")
_EXPIRE = _MAKE_DUE.where(leases.c.state == "leased", leases.c.expires_at < bindparam("moment")).returning(
    leases
)
_RECALL = _MAKE_DUE.where(leases.c.state == "sent", leases.c.sent_at < bindparam("moment"))
_LOAD_FAILURES = select(load_failures).where(load_failures.c.experiment_key == bindparam("key"))
_LAST_CLAIMED = (
    select(func.max(leases.c.sent_at))
    .join_from(leases, workers, leases.c.worker_id == workers.c.id)
    .where(leases.c.state == "leased", workers.c.standing)
)


def expire_leases(conn: Connection, experiment: ExperimentRow, moment: float) -> None:
    """The trials of dead workers become due, or `lost` when that was their last attempt."""
    expired = conn.execute(_EXPIRE, {"key": experiment.key, "moment": moment}).all()
    if spent := [lease for lease in expired if lease.attempt >= MAX_ATTEMPTS]:
        bodies = cases.bodies(conn, experiment.key, {lease.case_id for lease in spent})
        lost = [(lease, _lost(experiment, lease, bodies[lease.case_id], moment)) for lease in spent]
        commits.store(conn, experiment, lost, moment)


def recall_undelivered(conn: Connection, experiment: ExperimentRow, serving: Sequence[Row[Any]]) -> None:
    """A task is taken for lost if a worker has sat idle since it was sent, or has claimed a later one.

    A mistake costs only a duplicate task.
    """
    evidence = [worker.seen_at for worker in serving if worker.idle_slots]
    if experiment.driver == "fleet":
        evidence.append(conn.scalar(_LAST_CLAIMED) or 0)
    if evidence:
        conn.execute(
            _RECALL, {"key": experiment.key, "moment": max(evidence) - _DELIVERY_LEASES * lease_s(conn)}
        )


def stop_if_unloadable(conn: Connection, experiment: ExperimentRow, serving: Sequence[Row[Any]]) -> None:
    """Fail an experiment that no worker can load, or pause it if one of them only lacks room."""
    errors = {row.worker_id: row.error for row in conn.execute(_LOAD_FAILURES, {"key": experiment.key})}
    if experiment.paused is not None or not serving or any(worker.id not in errors for worker in serving):
        return
    if full := [worker.id for worker in serving if disk.is_lack_of_room(errors[worker.id])]:
        lifecycle.pause(conn, experiment, f"The disk of worker {full[0]} is full. {errors[full[0]]}")
    else:
        reason = f"No worker could load the eval. {errors[serving[0].id]}"
        lifecycle.fail(conn, experiment, {"reason": reason, "case_ids": []})


def _lost(experiment: ExperimentRow, lease: Row[Any], case: str, moment: float) -> Commit:
    measurements: Measurements = {
        "outcome": "lost",
        "scores": {},
        "scorer_errors": {},
        "duration_s": 0,
        "usage": no_usage(),
        "error": f"Its worker stopped answering on each of {lease.attempt} attempts.",
    }
    times_ns = int(lease.claimed_at * 1e9), int(moment * 1e9)
    root = attrs.root(
        new_span_id(), *times_ns, lease.trial, lease.attempt, json.loads(case)["input"], measurements
    )
    root["attributes"] |= attrs.stamps(experiment.id, lease.case_id, experiment.config, experiment.plan)
    evidence: Evidence = {
        "output": None,
        "tool_calls": [],
        "traceback": None,
        "score_details": {},
        "truncated": [],
        "printed": "",
        "dropped_spans": 0,
    }
    return {
        "experiment_id": experiment.id,
        "case_id": lease.case_id,
        "trial": lease.trial,
        "trace_id": lease.trace_id,
        "marks": measurements,
        "score_owners": {},
        "evidence": to_json(evidence),
        "spans": [(root["span_id"], to_json(root))],
    }
