"""A sync applies a worker's commits, releases and claims. Each can be repeated without changing anything.

Slots are idle while it runs, and every worker waits for the same lock. So it takes two round trips to the store: one
that locks and reads, and one that writes and commits.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Executable, bindparam, delete, func, select, update

from evalfleet_core.model.results import Measurements
from evalfleet_core.model.working import Claim, Commit, Fate, Grant, Release, Sync, Synced
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database, later, lease_s, now_later, upsert
from evalfleet_registry.store.experiments import cases, results, tally
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.results import NewResult, ResultRow
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import copying, lifecycle, policy
from evalfleet_registry.store.scheduling.policy import EARLY_ABORT_TRIALS, Lease
from evalfleet_registry.store.schema import leases, load_failures
from evalfleet_registry.store.traces import codec

LEASE_COLUMNS = leases.c[Lease._fields]

_OWN = leases.c.experiment_key == bindparam("key")
_OF_ID = leases.c.experiment_key == experiments.KEY_OF_ID
_OF_CASES = select(*LEASE_COLUMNS).where(_OF_ID, leases.c.case_id.in_(bindparam("ids", expanding=True)))
_RUNNING = select(func.count()).where(_OF_ID, leases.c.state == "leased")
_BODIES = select(cases.resolved.c.case_id, cases.resolved.c.body).where(
    cases.resolved.c.experiment_key == experiments.KEY_OF_ID,
    cases.resolved.c.case_id.in_(bindparam("ids", expanding=True)),
)
_CHANGE = update(leases).where(_OWN, leases.c.number == bindparam("trial_number"))
_END = delete(leases).where(_OWN, leases.c.number.in_(bindparam("numbers", expanding=True)))
_TERMS = "state", "attempt", "trace_id", "worker_id", "claimed_at", "expires_at"
_TAKE: dict[str, Executable] = {}


@dataclass
class _Locked:
    """What a sync read of one experiment as it took the lock, kept true as the sync goes on."""

    experiment: ExperimentRow
    leases: dict[tuple[str, int], Lease]
    """Those that the sync names, by case id and trial. An ended experiment has none, which freezes its results."""
    running: int
    bodies: dict[str, str]
    moment: float
    stopped: bool = False
    """Whether this sync has paused or ended the experiment."""

    def take_own(self, attempt: Claim) -> Lease | None:
        """Take out the attempt's lease. One that has expired still counts, until another attempt claims the trial."""
        trial = (attempt["case_id"], attempt["trial"])
        if trial not in self.leases or self.leases[trial].trace_id != attempt["trace_id"]:
            return None
        self.running -= self.leases[trial].state == "leased"
        return self.leases.pop(trial)


def apply(database: Database, sync: Sync, size_bytes: int = 0) -> Synced:
    fates: dict[str, Fate] = {}
    grants: dict[str, Grant] = {}
    traces = {
        commit["trace_id"]: codec.encode_texts(text for _, text in commit["spans"])
        for commit in sync["commits"]
    }
    named: list[Claim] = [*sync["commits"], *sync["releases"], *sync["claims"]]
    # Locking in one order keeps two workers from deadlocking.
    in_order = sorted({item["experiment_id"] for item in named})
    with database.schedule(size_bytes) as conn:
        for read in [_lock(conn, experiment_id, named, sync["claims"]) for experiment_id in in_order]:
            try:
                locked = read()
            except NotFound:
                continue
            experiment_id = locked.experiment.id
            if commits := [item for item in sync["commits"] if item["experiment_id"] == experiment_id]:
                fates |= _commit(conn, locked, commits, traces)
            if releases := [item for item in sync["releases"] if item["experiment_id"] == experiment_id]:
                _release(conn, locked, sync["worker_id"], releases)
            if claims := [item for item in sync["claims"] if item["experiment_id"] == experiment_id]:
                grants |= _claim(conn, locked, sync["worker_id"], claims)
    return {
        "commits": [fates.get(commit["trace_id"], "discarded") for commit in sync["commits"]],
        "grants": [grants.get(claim["trace_id"]) for claim in sync["claims"]],
    }


def _lock(
    conn: Connection, experiment_id: str, named: Sequence[Claim], claims: Sequence[Claim]
) -> Callable[[], _Locked]:
    """Lock an experiment, and read `later` all that a healthy sync needs of it."""

    def of(trials: Sequence[Claim]) -> dict[str, Any]:
        ids = {trial["case_id"] for trial in trials if trial["experiment_id"] == experiment_id}
        return {"id": experiment_id, "ids": list(ids)}

    experiment = experiments.get_later(conn, experiment_id, lock=True)
    found, claimed, moment = later(conn, _OF_CASES, of(named)), of(claims), now_later(conn)
    running = later(conn, _RUNNING, claimed) if claimed["ids"] else lambda: [[0]]
    bodies = later(conn, _BODIES, claimed) if claimed["ids"] else list
    return lambda: _Locked(
        experiment(),
        {(lease.case_id, lease.trial): lease for lease in map(Lease._make, found())},
        running()[0][0],
        {row[0]: row[1] for row in bodies()},
        moment(),
    )


def _claim(conn: Connection, locked: _Locked, worker_id: str, claims: Sequence[Claim]) -> dict[str, Grant]:
    """Lease the trials that may start, and return their grants by trace id."""
    experiment, found, moment = locked.experiment, locked.leases, locked.moment
    if locked.stopped or (experiment.driver != "fleet" and experiment.driver_id != worker_id):
        return {}
    free_slots = experiment.concurrency - locked.running if experiment.concurrency else len(claims)
    granted: dict[str, Lease] = {}
    turned_away = []
    for claim in claims:
        trial, trace_id = (claim["case_id"], claim["trial"]), claim["trace_id"]
        if trial not in found or not (lease := policy.answer_claim(found[trial], trace_id, free_slots)):
            continue
        free_slots -= found.pop(trial).state == "sent"
        if lease.state == "leased":
            granted[trace_id] = lease
        else:
            turned_away.append({"key": experiment.key, "trial_number": lease.number, "state": lease.state})
    if turned_away:
        conn.execute(_CHANGE, turned_away)
    if not granted:
        return {}
    terms = {"worker_id": worker_id, "claimed_at": moment, "expires_at": moment + lease_s(conn)}
    terms |= {"experiment_key": experiment.key, "sent_at": moment}
    conn.execute(_take(conn), [lease._asdict() | terms for lease in granted.values()])
    earlier = copying.earlier(conn, experiment, [lease.number for lease in granted.values()])
    grants: dict[str, Grant] = {}
    for trace_id, lease in granted.items():
        case = locked.bodies[lease.case_id]
        grants[trace_id] = {"workspace_id": experiment.workspace_id, "attempt": lease.attempt, "case": case}
        if lease.number in earlier:
            grants[trace_id]["earlier"] = earlier[lease.number]
    return grants


def _take(conn: Connection) -> Executable:
    """Return what gives leases their terms. Each row exists, but only an INSERT takes many rows in one statement."""
    if (known := _TAKE.get(conn.dialect.name)) is None:
        insert = upsert(conn, leases)
        terms = {name: insert.excluded[name] for name in _TERMS}
        known = _TAKE[conn.dialect.name] = insert.on_conflict_do_update(
            index_elements=leases.primary_key, set_=terms
        )
    return known


def _commit(
    conn: Connection, locked: _Locked, offered: Sequence[Commit], traces: Mapping[str, codec.Encoded]
) -> dict[str, Fate]:
    """Store the results of the attempts that hold a lease. Return, by trace id, those that are not discarded."""
    experiment, accepted = locked.experiment, []
    for commit in offered:
        if lease := locked.take_own(commit):
            row = result_of(lease, commit["marks"], commit["evidence"], locked.moment)
            accepted.append(NewResult(row, traces[commit["trace_id"]], commit["score_owners"]))
    locked.stopped |= store_results(conn, experiment, accepted)
    fates: dict[str, Fate] = {new.row.trace_id: "stored" for new in accepted}
    if others := [commit["case_id"] for commit in offered if commit["trace_id"] not in fates]:
        c = schema.results.c
        stored = select(c.trace_id).where(c.experiment_key == experiment.key, c.case_id.in_(others))
        for (trace_id,) in later(conn, stored)():
            fates.setdefault(trace_id, "repeated")
        discarded = [commit for commit in offered if commit["trace_id"] not in fates]
        if experiment.status == "running" and tally.add_superseded(experiment.tally, discarded):
            experiments.change(conn, experiment, tally=experiment.tally)
            if (current := experiments.get(conn, experiment.id)).status == "running":
                locked.stopped |= lifecycle.hold_to_max_cost(conn, current)
    return fates


def result_of(lease: Lease, measurements: Measurements, evidence: str, moment: float) -> ResultRow:
    assert lease.trace_id is not None, "Only a trial that was claimed can end."
    trial = lease.number, lease.case_id, lease.trial
    return ResultRow(*trial, lease.attempt, lease.trace_id, moment, measurements, evidence)


def store_results(conn: Connection, experiment: ExperimentRow, finished: Sequence[NewResult]) -> bool:
    """Trade each trial's lease for its one result and its trace. The experiment is locked and running.

    Say whether that has paused or ended it.
    """
    if not finished:
        return False
    numbers, done = [new.row.number for new in finished], experiment.done + len(finished)
    results.add(conn, experiment.key, experiment.tally, finished)
    conn.execute(_END, {"key": experiment.key, "numbers": numbers})
    experiments.change(conn, experiment, done=done, tally=experiment.tally)
    capped = lifecycle.hold_to_max_cost(conn, experiment._replace(done=done))
    may_abort = experiment.required_plan.get("early_abort", True)
    if may_abort and min(numbers) < EARLY_ABORT_TRIALS < experiment.total:
        first = list(results.measurements(conn, experiment.key, range(EARLY_ABORT_TRIALS)))
        if failure := policy.early_abort(first):
            lifecycle.fail(conn, experiment, failure)
            return True
    return capped


def _release(conn: Connection, locked: _Locked, worker_id: str, releases: Sequence[Release]) -> None:
    experiment = locked.experiment
    for release in releases:
        if (lease := locked.take_own(release)) is None:
            continue
        change = {"state": "due", "attempt": lease.attempt - 1, "trace_id": None}
        conn.execute(_CHANGE, {"key": experiment.key, "trial_number": lease.number, **change})
        if error := release["load_error"]:
            failure = {"worker_id": worker_id, "error": error, "no_room": release.get("no_room", False)}
            insert = upsert(conn, load_failures).values(experiment_key=experiment.key, **failure)
            conn.execute(insert.on_conflict_do_nothing())
