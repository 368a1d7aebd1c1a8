"""A sync applies a worker's commits, releases and claims. Each can be repeated without changing anything."""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, bindparam, delete, func, select, update

from evalfleet_core.model.experiments import TrialRef
from evalfleet_core.model.results import Measurements
from evalfleet_core.model.working import Claim, Commit, Fate, Grant, Release, Sync, Synced
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import lease_s, now, upsert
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
_OF_CASES = select(*LEASE_COLUMNS).where(_OWN, leases.c.case_id.in_(bindparam("ids", expanding=True)))
_RUNNING = select(func.count()).where(_OWN, leases.c.state == "leased")
_CHANGE = update(leases).where(_OWN, leases.c.number == bindparam("trial_number"))
_END = delete(leases).where(_OWN, leases.c.number.in_(bindparam("numbers", expanding=True)))

_Leases = dict[tuple[str, int], Lease]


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
        if commits := [item for item in sync["commits"] if item["experiment_id"] == experiment_id]:
            fates |= _commit(conn, experiment, commits)
        if releases := [item for item in sync["releases"] if item["experiment_id"] == experiment_id]:
            _release(conn, experiment, sync["worker_id"], releases)
        if claims := [item for item in sync["claims"] if item["experiment_id"] == experiment_id]:
            grants |= _claim(conn, experiment, sync["worker_id"], claims)
    return {
        "commits": [fates.get(commit["trace_id"], "discarded") for commit in sync["commits"]],
        "grants": [grants.get(claim["trace_id"]) for claim in sync["claims"]],
    }


def _claim(
    conn: Connection, experiment: ExperimentRow, worker_id: str, claims: Sequence[Claim]
) -> dict[str, Grant]:
    """Lease the trials that may start, and return their grants by trace id."""
    if experiment.driver != "fleet" and experiment.driver_id != worker_id:
        return {}
    found, free_slots = _leases(conn, experiment, claims), len(claims)
    if experiment.concurrency:
        free_slots = experiment.concurrency - conn.execute(_RUNNING, {"key": experiment.key}).scalar_one()
    moment = now(conn)
    terms = {"worker_id": worker_id, "claimed_at": moment, "expires_at": moment + lease_s(conn)}
    granted: dict[str, Lease] = {}
    taken, turned_away = [], []
    for claim in claims:
        trial, trace_id = (claim["case_id"], claim["trial"]), claim["trace_id"]
        if trial not in found or not (lease := policy.answer_claim(found[trial], trace_id, free_slots)):
            continue
        free_slots -= found.pop(trial).state == "sent"
        row = {"key": experiment.key, "trial_number": lease.number, "state": lease.state}
        if lease.state == "leased":
            granted[trace_id] = lease
            taken.append(row | terms | {"attempt": lease.attempt, "trace_id": trace_id})
        else:
            turned_away.append(row)
    if turned_away:
        conn.execute(_CHANGE, turned_away)
    if not taken:
        return {}
    conn.execute(_CHANGE, taken)
    bodies = cases.bodies(conn, experiment.key, {lease.case_id for lease in granted.values()})
    earlier = copying.earlier(conn, experiment, [lease.number for lease in granted.values()])
    grants: dict[str, Grant] = {}
    for trace_id, lease in granted.items():
        case = bodies[lease.case_id]
        grants[trace_id] = {"workspace_id": experiment.workspace_id, "attempt": lease.attempt, "case": case}
        if lease.number in earlier:
            grants[trace_id]["earlier"] = earlier[lease.number]
    return grants


def _commit(conn: Connection, experiment: ExperimentRow, offered: Sequence[Commit]) -> dict[str, Fate]:
    """Store the results of the attempts that hold a lease. Return, by trace id, those that are not discarded."""
    found, moment = _leases(conn, experiment, offered), now(conn)
    accepted = []
    for commit in offered:
        if lease := _take_own(found, commit):
            row = result_of(lease, commit["marks"], commit["evidence"], moment)
            trace = codec.encode_texts(text for _, text in commit["spans"])
            accepted.append(NewResult(row, trace, commit["score_owners"]))
    store_results(conn, experiment, accepted)
    fates: dict[str, Fate] = {new.row.trace_id: "stored" for new in accepted}
    if others := [commit["case_id"] for commit in offered if commit["trace_id"] not in fates]:
        c = schema.results.c
        stored = select(c.trace_id).where(c.experiment_key == experiment.key, c.case_id.in_(others))
        for trace_id in conn.scalars(stored):
            fates.setdefault(trace_id, "repeated")
        discarded = [commit for commit in offered if commit["trace_id"] not in fates]
        if experiment.status == "running" and tally.add_superseded(experiment.tally, discarded):
            experiments.change(conn, experiment, tally=experiment.tally)
            if (current := experiments.get(conn, experiment.id)).status == "running":
                lifecycle.hold_to_max_cost(conn, current)
    return fates


def result_of(lease: Lease, measurements: Measurements, evidence: str, moment: float) -> ResultRow:
    assert lease.trace_id is not None, "Only a trial that was claimed can end."
    trial = lease.number, lease.case_id, lease.trial
    return ResultRow(*trial, lease.attempt, lease.trace_id, moment, measurements, evidence)


def store_results(conn: Connection, experiment: ExperimentRow, finished: Sequence[NewResult]) -> None:
    """Trade each trial's lease for its one result and its trace. The experiment is locked and running."""
    if not finished:
        return
    numbers, done = [new.row.number for new in finished], experiment.done + len(finished)
    results.add(conn, experiment.key, experiment.tally, finished)
    conn.execute(_END, {"key": experiment.key, "numbers": numbers})
    experiments.change(conn, experiment, done=done, tally=experiment.tally)
    lifecycle.hold_to_max_cost(conn, experiment._replace(done=done))
    may_abort = experiment.required_plan.get("early_abort", True)
    if may_abort and min(numbers) < EARLY_ABORT_TRIALS < experiment.total:
        first = list(results.measurements(conn, experiment.key, range(EARLY_ABORT_TRIALS)))
        if failure := policy.early_abort(first):
            lifecycle.fail(conn, experiment, failure)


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
            failure = {"worker_id": worker_id, "error": error, "no_room": release.get("no_room", False)}
            insert = upsert(conn, load_failures).values(experiment_key=experiment.key, **failure)
            conn.execute(insert.on_conflict_do_nothing())


def _leases(conn: Connection, experiment: ExperimentRow, trials: Iterable[TrialRef]) -> _Leases:
    """Return the leases by case id and trial. An ended experiment has none, which is what freezes its results."""
    rows = conn.execute(_OF_CASES, {"key": experiment.key, "ids": [trial["case_id"] for trial in trials]})
    return {(lease.case_id, lease.trial): lease for lease in map(Lease._make, rows)}


def _take_own(found: _Leases, attempt: Claim) -> Lease | None:
    """Take out the attempt's lease. One that has expired still counts, until another attempt claims the trial."""
    trial = (attempt["case_id"], attempt["trial"])
    return found.pop(trial) if trial in found and found[trial].trace_id == attempt["trace_id"] else None
