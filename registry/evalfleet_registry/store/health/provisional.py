"""A provisional failure, which waits in its trial's lease until it is known whose failure it is."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, select, update

from evalfleet_core.model.working import Commit
from evalfleet_registry.store.db.database import later
from evalfleet_registry.store.experiments import tally
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.health import sickness
from evalfleet_registry.store.scheduling.policy import Lease
from evalfleet_registry.store.schema import leases

_OWN = leases.c.experiment_key == bindparam("key")
_CHANGE = update(leases).where(_OWN, leases.c.number == bindparam("trial_number"))
_READ = select(leases.c.number, leases.c.provisional).where(
    _OWN, leases.c.number.in_(bindparam("numbers", expanding=True))
)


class Offer(NamedTuple):
    """A commit, with the lease of its attempt."""

    lease: Lease
    commit: Commit


def screen(
    conn: Connection, experiment: ExperimentRow, worker_id: str, offers: Sequence[Offer], now: float
) -> tuple[list[Offer], list[Offer]]:
    """Return the offers to store now, and those that are kept as provisional. The rest are never results."""
    if experiment.driver != "fleet":
        return list(offers), []
    to_store, kept = [], []
    for lease, commit in offers:
        ended = sickness.Ended(lease.number, lease.case_id, commit["trace_id"], commit["marks"])
        match sickness.note(experiment.health, worker_id, ended, now):
            case "store":
                to_store.append(Offer(lease, commit))
            case "hold":
                kept.append(Offer(lease, commit))
                tally.count_provisional(experiment.tally, commit["marks"], +1)
                held = {"attempt": lease.attempt, "commit": commit}
                _change(conn, experiment, lease.number, state="provisional", provisional=held)
            case "check":
                _change(conn, experiment, lease.number, state="provisional")
            case "run_again":
                run_again(conn, experiment, lease)
    return to_store, kept


def take(conn: Connection, experiment: ExperimentRow, numbers: Collection[int]) -> list[Offer]:
    """Return these trials' provisional failures, as they were offered, and stop counting their cost."""
    offers = []
    for number, held in later(conn, _READ, {"key": experiment.key, "numbers": list(numbers)})():
        commit: Commit = held["commit"]
        lease = Lease(
            number, commit["case_id"], commit["trial"], "leased", held["attempt"], commit["trace_id"]
        )
        tally.count_provisional(experiment.tally, commit["marks"], -1)
        offers.append(Offer(lease, commit))
    return offers


def run_again(conn: Connection, experiment: ExperimentRow, lease: Lease) -> None:
    """Make the trial due, at no cost in attempts."""
    _change(conn, experiment, lease.number, state="due", attempt=lease.attempt - 1, provisional=None)


def send_for_check(conn: Connection, experiment: ExperimentRow, number: int) -> None:
    """Make the trial due, and keep its failure. As one that has had an attempt, it jumps the queue."""
    _change(conn, experiment, number, state="due", attempt=1)


def _change(conn: Connection, experiment: ExperimentRow, number: int, **values: Any) -> None:
    conn.execute(
        _CHANGE, {"key": experiment.key, "trial_number": number, "trace_id": None, "reported": None, **values}
    )
