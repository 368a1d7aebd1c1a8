"""What trials report while they run: what they have paid, and the parts of their recordings.

The sum of a trial's payments, over all its attempts, is in its lease and in the experiment's bill. When the trial ends,
whatever its result does not account for is superseded. So a call that a later attempt was given again counts once.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select

from evalfleet_core.model.working import Commit, Progress
from evalfleet_core.traces.paid import Paid
from evalfleet_registry.store.db.database import later, update_many
from evalfleet_registry.store.experiments import tally
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling.policy import Lease, Reported
from evalfleet_registry.store.schema import leases, recording_parts
from evalfleet_registry.store.traces.compression import compress, decompress

_NOTHING = Reported(paid=Paid(), serials={}, parts=0)

_PARTS = recording_parts.c
_OF_TRIALS = (
    _PARTS.experiment_key == bindparam("key"),
    _PARTS.number.in_(bindparam("numbers", expanding=True)),
)
_READ = select(_PARTS.number, _PARTS.packed).where(*_OF_TRIALS).order_by(_PARTS.number, _PARTS.position)
_DROP = delete(recording_parts).where(*_OF_TRIALS)
_INSERT = insert(recording_parts)


def note(
    conn: Connection,
    experiment: ExperimentRow,
    held: dict[tuple[str, int], Lease],
    reports: Sequence[Progress],
) -> None:
    """Keep each report once, though it be repeated. This updates `held`, and the tally for the caller to store."""
    changed: dict[int, dict[str, Any]] = {}
    parts: list[dict[str, Any]] = []
    for report in reports:
        trial, trace_id, paid = (report["case_id"], report["trial"]), report["trace_id"], report["paid"]
        if (lease := held.get(trial)) is None or lease.state == "provisional":
            tally.add_superseded(experiment.tally, [tally.Spending(f"{trace_id} {report['serial']}", paid)])
            continue
        before = lease.reported or _NOTHING
        if report["serial"] <= before["serials"].get(trace_id, 0):
            continue
        tally.add_cost(experiment.tally, paid.known_cost_usd)
        reported = Reported(
            paid=Paid.total([before["paid"], paid]),
            serials=before["serials"] | {trace_id: report["serial"]},
            parts=before["parts"] + bool(report["parts"]),
        )
        held[trial] = lease._replace(reported=reported)
        changed[lease.number] = held[trial]._asdict() | {"experiment_key": experiment.key, "sent_at": 0}
        if report["parts"]:
            place = {"experiment_key": experiment.key, "number": lease.number, "position": before["parts"]}
            parts.append(place | {"packed": compress("\n".join(report["parts"]))})
    if changed:
        conn.execute(update_many(conn, leases, "reported"), list(changed.values()))
    if parts:
        conn.execute(_INSERT, parts)


def recorded(conn: Connection, experiment: ExperimentRow, granted: Iterable[Lease]) -> dict[int, list[str]]:
    """Return, by trial number, what earlier attempts have recorded. A trial without any costs no query."""
    found: dict[int, list[str]] = {}
    if numbers := _with_parts(granted):
        for number, packed in later(conn, _READ, {"key": experiment.key, "numbers": numbers})():
            found.setdefault(number, []).extend(decompress(packed).split("\n"))
    return found


def settle(conn: Connection, experiment: ExperimentRow, ended: Sequence[tuple[Lease, Commit | None]]) -> None:
    """Take these trials' reports out of the bill, and supersede what the commit that ends each does not account for.

    The recordings go too. A failure that is run again to check a worker must not get that worker's replies.
    """
    for lease, commit in ended:
        if not (lease.reported or (commit and "paid" in commit)):
            continue
        reported = lease.reported or _NOTHING
        paid, attempts = Paid._make(reported["paid"]), set(reported["serials"])
        tally.add_cost(experiment.tally, -paid.known_cost_usd)
        if commit:
            paid = Paid.total([paid, commit.get("paid", Paid())]).less(commit.get("accounted", Paid()))
            attempts.discard(commit["trace_id"])
        tally.supersede(experiment.tally, paid, max(1, len(attempts)))
    if numbers := _with_parts(lease for lease, _ in ended):
        conn.execute(_DROP, {"key": experiment.key, "numbers": numbers})


def settle_all(conn: Connection, experiment: ExperimentRow) -> bool:
    """Supersede all that trials without a result have paid, as the experiment ends. Say if there were any."""
    query = select(*leases.c[Lease._fields]).where(leases.c.experiment_key == experiment.key)
    unfinished = later(conn, query.where(leases.c.reported.is_not(None)))()
    settle(conn, experiment, [(Lease._make(row), None) for row in unfinished])
    return bool(unfinished)


def _with_parts(trials: Iterable[Lease]) -> list[int]:
    return [lease.number for lease in trials if lease.reported and lease.reported["parts"]]
