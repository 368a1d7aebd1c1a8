"""Keeping a worker from an experiment's trials, and what becomes of an experiment that no worker can run.

These are pure functions, which change only the `Health` that they are given.
"""

from collections.abc import Sequence
from typing import NamedTuple

from evalfleet_core.base.figures import count
from evalfleet_core.base.values import clip
from evalfleet_core.model.exclusions import Exclusion, ExclusionKind, Trouble
from evalfleet_core.model.experiments import Failure, Pause, PauseKind
from evalfleet_registry.store.health.state import Health

_RETRY_LEASES = 2
_PATIENCE_LEASES = 60
_MAX_REASON_CHARS = 4000
_PAUSE_AT_ONCE: dict[ExclusionKind, PauseKind] = {
    "disk_full": "worker_disk_full",
    "outdated_scorers": "outdated_scorers",
}


class Wait(NamedTuple):
    """What decides how long a standing fleet waits for a worker that can run an experiment."""

    able_left_at: float | None
    """When a worker without trouble was last heard, if one has left since the experiment began."""
    now: float
    lease_s: float


def of_worker(health: Health, worker_id: str) -> Exclusion | None:
    kind: ExclusionKind
    record, failure = health.get("records", {}).get(worker_id), health.get("load_failures", {}).get(worker_id)
    if record and (sick := record.get("sick")):
        kind, reason = "sick", sick["evidence"]
        reason += f"\nIts {count(sick['run_again'], 'failed trial')} ran again, at no cost in attempts."
    elif failure and failure["retry_at"] is not None:
        kind, reason = failure["kind"], failure["reason"]
    elif record and "check" in record:
        kind, reason = "suspect", "Its failures are provisional, while some are tried on other workers."
    else:
        return None
    return {"worker_id": worker_id, "kind": kind, "reason": reason}


def listed(health: Health) -> list[Exclusion]:
    ids = sorted({*health.get("records", ()), *health.get("load_failures", ())})
    return [found for worker_id in ids if (found := of_worker(health, worker_id))]


def covers(health: Health, serving: Sequence[str]) -> bool:
    """Say whether there are workers, and every one is excluded."""
    return bool(serving) and all(of_worker(health, worker_id) for worker_id in serving)


def unable_to_load(health: Health) -> set[str]:
    return {id_ for id_, one in health.get("load_failures", {}).items() if one["retry_at"] is not None}


def has_had_trouble(health: Health, worker_id: str) -> bool:
    return worker_id in health.get("load_failures", ()) or of_worker(health, worker_id) is not None


def note_trouble(
    health: Health, worker_id: str, trouble: Trouble, tried_s: float, now: float, lease_s: float
) -> None:
    """Exclude the worker until it is due another try.

    The wait grows with the time that the try took, or slow importers would never all be excluded at once.
    """
    failures = health.setdefault("load_failures", {})
    failures[worker_id] = {
        "kind": trouble["kind"],
        "reason": clip(trouble["reason"], _MAX_REASON_CHARS),
        "since": failures[worker_id]["since"] if worker_id in failures else now,
        "retry_at": now + max(_RETRY_LEASES * lease_s, 4 * tried_s),
    }


def retry_if_due(health: Health, worker_id: str, now: float) -> bool:
    """Let the worker try to load the eval again, and say whether that is new."""
    failure = health.get("load_failures", {}).get(worker_id)
    if failure is None or failure["retry_at"] is None or failure["since"] <= now < failure["retry_at"]:
        return False
    failure["retry_at"] = None
    return True


def note_loaded(health: Health, worker_id: str) -> None:
    health.get("load_failures", {}).pop(worker_id, None)


def retry_all(health: Health, now: float) -> None:
    for failure in health.get("load_failures", {}).values():
        failure["since"], failure["retry_at"] = now, None


def if_none_can_run(
    health: Health, serving: Sequence[str], done: int, wait: Wait | None
) -> Pause | Failure | None:
    """Decide for an experiment whose every worker is excluded. None is to wait, for a retry or a new worker.

    It fails only if nothing shows that its eval can be loaded at all. An embedded run has no `wait`.
    """
    found = [exclusion for worker_id in serving if (exclusion := of_worker(health, worker_id))]
    for kind, pause_kind in _PAUSE_AT_ONCE.items():
        if first := next((one for one in found if one["kind"] == kind), None):
            whose = f"The disk of worker {first['worker_id']} is full. " if kind == "disk_full" else ""
            return Pause(whose + first["reason"], pause_kind)
    if done or health.get("records") or (wait and wait.able_left_at is not None):
        since = max(_since(health, worker_id) for worker_id in serving)
        if wait and abs(wait.now - max(since, wait.able_left_at or 0)) < _PATIENCE_LEASES * wait.lease_s:
            return None
    elif all(one["kind"] == "load" for one in found):
        return {"reason": f"No worker could load the eval. {found[0]['reason']}", "case_ids": []}
    return Pause(
        f"No worker can run it. Worker {found[0]['worker_id']}: {found[0]['reason']}", "no_able_worker"
    )


def _since(health: Health, worker_id: str) -> float:
    record = health.get("records", {}).get(worker_id)
    finding = record and (record.get("sick") or record.get("check"))
    return (finding or health["load_failures"][worker_id])["since"]
