"""A worker's commits, releases and claims. Each can be repeated without changing anything."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from sqlalchemy import Connection, Row, bindparam, func, select, update

from evalfleet_core.model.experiments import TrialRef
from evalfleet_core.model.working import Claim, Commit, Grant, Release, Sync, Synced
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.db.database import lease_s, now, upsert
from evalfleet_registry.store.experiments import cases, spending
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import commits, derived
from evalfleet_registry.store.schema import leases, load_failures, results

Leases = dict[tuple[str, int], Row[Any]]
Fate = Literal["stored", "repeated", "discarded"]

_OWN = leases.c.experiment_key == bindparam("key")
_OF_CASES = select(leases).where(_OWN, leases.c.case_id.in_(bindparam("ids", expanding=True)))
_RUNNING = select(func.count()).where(_OWN, leases.c.state == "leased")
_CHANGE = update(leases).where(_OWN, leases.c.number == bindparam("trial_number"))


def apply(conn: Connection, sync: Sync) -> Synced:
    fates: dict[str, Fate] = {}
    grants: dict[str, Grant] = {}
    named: list[Claim] = [*sync["commits"], *sync["releases"], *sync["claims"]]
    # Locking in one order keeps two workers from deadlocking.
    for experiment_id in sorted({item["experiment_id"] for item in named}):
        try:
            experiment = experiments.get(conn, experiment_id, lock=True)
        except NotFound:
            continue
        if own_commits := [item for item in sync["commits"] if item["experiment_id"] == experiment_id]:
            fates |= _commit(conn, experiment, own_commits)
        if releases := [item for item in sync["releases"] if item["experiment_id"] == experiment_id]:
            _release(conn, experiment, sync["worker_id"], releases)
        if claims := [item for item in sync["claims"] if item["experiment_id"] == experiment_id]:
            grants |= _claim(conn, experiment, sync["worker_id"], claims)
    return {
        "commits": [fates.get(commit["trace_id"], "discarded") for commit in sync["commits"]],
        "grants": [grants.get(claim["trace_id"]) for claim in sync["claims"]],
    }


def _leases(conn: Connection, experiment: ExperimentRow, trials: Iterable[TrialRef]) -> Leases:
    """An experiment that has ended has none, which is what freezes its results."""
    rows = conn.execute(_OF_CASES, {"key": experiment.key, "ids": [trial["case_id"] for trial in trials]})
    return {(row.case_id, row.trial): row for row in rows}


def _take_own(found: Leases, attempt: Claim) -> Row[Any] | None:
    """The attempt's lease. One that has expired still counts, until another attempt claims the trial."""
    trial = (attempt["case_id"], attempt["trial"])
    return found.pop(trial) if trial in found and found[trial].trace_id == attempt["trace_id"] else None


def _commit(conn: Connection, experiment: ExperimentRow, offered: Sequence[Commit]) -> dict[str, Fate]:
    found = _leases(conn, experiment, offered)
    accepted = [(lease, commit) for commit in offered if (lease := _take_own(found, commit)) is not None]
    commits.store(conn, experiment, accepted, now(conn))
    fates: dict[str, Fate] = {commit["trace_id"]: "stored" for _, commit in accepted}
    if others := [commit["case_id"] for commit in offered if commit["trace_id"] not in fates]:
        stored = select(results.c.trace_id).where(
            results.c.experiment_key == experiment.key, results.c.case_id.in_(others)
        )
        for trace_id in conn.scalars(stored):
            fates.setdefault(trace_id, "repeated")
        discarded = [commit for commit in offered if commit["trace_id"] not in fates]
        if experiment.status == "running" and spending.add_superseded(experiment.tally, discarded):
            experiments.change(conn, experiment, tally=experiment.tally)
            if (current := experiments.get(conn, experiment.id)).status == "running":
                commits.hold_to_max_cost(conn, current, current.done)
    return fates


def _release(
    conn: Connection, experiment: ExperimentRow, worker_id: str, releases: Sequence[Release]
) -> None:
    found = _leases(conn, experiment, releases)
    for release in releases:
        if (lease := _take_own(found, release)) is None:
            continue
        change = {"state": "due", "attempt": lease.attempt - 1, "trace_id": None}
        conn.execute(_CHANGE, {"key": experiment.key, "trial_number": lease.number, **change})
        if error := release["load_error"]:
            failure = {"experiment_key": experiment.key, "worker_id": worker_id, "error": error}
            conn.execute(upsert(conn, load_failures).values(failure).on_conflict_do_nothing())


def _claim(
    conn: Connection, experiment: ExperimentRow, worker_id: str, claims: Sequence[Claim]
) -> dict[str, Grant]:
    if experiment.driver != "fleet" and experiment.driver_id != worker_id:
        return {}
    found = _leases(conn, experiment, claims)
    room = len(claims)
    if experiment.concurrency:
        room = experiment.concurrency - conn.execute(_RUNNING, {"key": experiment.key}).scalar_one()
    moment = now(conn)
    lease_terms = {
        "state": "leased",
        "worker_id": worker_id,
        "claimed_at": moment,
        "expires_at": moment + lease_s(conn),
    }
    granted: list[tuple[Claim, int]] = []
    taken, turned_away = [], []
    for claim in claims:
        trial = (claim["case_id"], claim["trial"])
        lease = found.get(trial)
        repeated = lease is not None and lease.trace_id == claim["trace_id"]
        if lease is None or not (lease.state == "sent" or (repeated and lease.state == "leased")):
            continue
        del found[trial]
        row = {"key": experiment.key, "trial_number": lease.number}
        if lease.state == "sent" and room <= 0:
            turned_away.append(row | {"state": "due"})
            continue
        room -= lease.state == "sent"
        attempt = lease.attempt if repeated else lease.attempt + 1
        taken.append(row | lease_terms | {"attempt": attempt, "trace_id": claim["trace_id"]})
        granted.append((claim, attempt))
    for changes in filter(None, (taken, turned_away)):
        conn.execute(_CHANGE, changes)
    bodies = cases.bodies(conn, experiment.key, {claim["case_id"] for claim, _ in granted})
    grants: dict[str, Grant] = {
        claim["trace_id"]: {
            "workspace_id": experiment.workspace_id,
            "attempt": attempt,
            "case": bodies[claim["case_id"]],
        }
        for claim, attempt in granted
    }
    if granted and "source" in experiment.plan:
        trace_ids: dict[Any, Any] = {row["trial_number"]: row["trace_id"] for row in taken}
        for number, earlier in derived.earlier(conn, experiment, list(trace_ids)).items():
            grants[trace_ids[number]]["earlier"] = earlier
    return grants
