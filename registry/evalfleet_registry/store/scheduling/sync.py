"""A sync applies a worker's progress, commits, releases and claims. Each can be repeated without changing anything.

Slots are idle while it runs, and every worker waits for the same lock. So it takes two round trips to the store: one
that locks and reads, and one that writes and commits.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, select, update

from evalfleet_core.model.exclusions import Exclusion
from evalfleet_core.model.experiments import Failure
from evalfleet_core.model.results import Measurements
from evalfleet_core.model.working import Claim, Commit, Fate, Grant, Release, Sync, Synced
from evalfleet_core.traces.paid import Paid
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database, later, lease_s, now_later, update_many
from evalfleet_registry.store.experiments import cases, results, tally
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.results import NewResult, ResultRow
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.health import exclusions, provisional, sickness
from evalfleet_registry.store.health.provisional import Offer
from evalfleet_registry.store.scheduling import copying, lifecycle, policy, probing, progress, unpriced
from evalfleet_registry.store.scheduling.policy import Lease
from evalfleet_registry.store.schema import leases
from evalfleet_registry.store.traces import codec, recordings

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
    has_results: bool = False
    is_unsaved: bool = False
    """Whether its tally or its health has changed since it was stored."""

    def take_own(self, attempt: Claim) -> Lease | None:
        """Take out the attempt's lease. One that has expired still counts, until another attempt claims the trial."""
        trial = (attempt["case_id"], attempt["trial"])
        if trial not in self.leases or self.leases[trial].trace_id != attempt["trace_id"]:
            return None
        self.running -= self.leases[trial].state == "leased"
        return self.leases.pop(trial)


def apply(database: Database, sync: Sync, size_bytes: int = 0) -> Synced:
    fates: dict[str, Fate] = {}
    grants: dict[str, Grant | Exclusion] = {}
    traces = {commit["trace_id"]: trace_of(commit) for commit in sync["commits"]}
    named: list[Claim] = [*sync.get("progress", ()), *sync["commits"], *sync["releases"], *sync["claims"]]
    # Locking in one order keeps two workers from deadlocking.
    in_order = sorted({item["experiment_id"] for item in named})
    with database.schedule(size_bytes) as conn:
        for read in [_lock(conn, experiment_id, named, sync["claims"]) for experiment_id in in_order]:
            try:
                locked = read()
            except NotFound:
                continue
            experiment_id = locked.experiment.id
            if reports := [one for one in sync.get("progress", ()) if one["experiment_id"] == experiment_id]:
                progress.note(conn, locked.experiment, locked.leases, reports)
                locked.is_unsaved = True
            if commits := [item for item in sync["commits"] if item["experiment_id"] == experiment_id]:
                fates |= _commit(conn, locked, sync["worker_id"], commits, traces)
            if releases := [item for item in sync["releases"] if item["experiment_id"] == experiment_id]:
                _release(conn, locked, sync["worker_id"], releases)
            if locked.is_unsaved:
                _keep_figures(conn, locked)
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


def _claim(
    conn: Connection, locked: _Locked, worker_id: str, claims: Sequence[Claim]
) -> dict[str, Grant | Exclusion]:
    """Lease the trials that may start. Return, by trace id, each grant, or why this worker gets none."""
    experiment, found, moment = locked.experiment, locked.leases, locked.moment
    if locked.stopped or (experiment.driver != "fleet" and experiment.driver_id != worker_id):
        return {}
    if (experiment.suite_id or experiment.parent_id) and experiment.max_cost_usd is not None:
        # Another experiment that shares it may have reached the cap.
        current = experiments.get(conn, experiment.id)
        if current.status == "running" and lifecycle.hold_to_max_cost(conn, current):
            return {}
    free_slots = experiment.concurrency - locked.running if experiment.concurrency else len(claims)
    if exclusions.retry_if_due(health := experiment.health, worker_id, moment):
        experiments.change(conn, experiment, health=health)
    excluded = exclusions.of_worker(health, worker_id)
    grants: dict[str, Grant | Exclusion] = {claim["trace_id"]: excluded for claim in claims if excluded}
    granted: dict[str, Lease] = {}
    turned_away = []
    for claim in claims:
        trial, trace_id = (claim["case_id"], claim["trial"]), claim["trace_id"]
        if trial not in found:
            continue
        for_check = sickness.checker_may_claim(health, worker_id, found[trial].number)
        may_claim = excluded is None if for_check is None else for_check
        if not (lease := policy.answer_claim(found[trial], trace_id, free_slots if may_claim else 0)):
            continue
        free_slots -= found.pop(trial).state == "sent"
        if lease.state == "leased":
            granted[trace_id] = lease
        else:
            turned_away.append({"key": experiment.key, "trial_number": lease.number, "state": lease.state})
    if turned_away:
        conn.execute(_CHANGE, turned_away)
    if not granted:
        return grants
    terms = {"worker_id": worker_id, "claimed_at": moment, "expires_at": moment + lease_s(conn)}
    terms |= {"experiment_key": experiment.key, "sent_at": moment}
    conn.execute(update_many(conn, leases, *_TERMS), [lease._asdict() | terms for lease in granted.values()])
    earlier = copying.earlier(conn, experiment, [lease.number for lease in granted.values()])
    recorded = progress.recorded(conn, experiment, granted.values())
    reusable = recordings.reusable(conn, experiment, granted.values())
    for trace_id, lease in granted.items():
        case = locked.bodies[lease.case_id]
        grant: Grant = {"workspace_id": experiment.workspace_id, "attempt": lease.attempt, "case": case}
        if lease.number in earlier:
            grant["earlier"] = earlier[lease.number]
        if lease.number in recorded:
            grant["recorded"] = recorded[lease.number]
        if lease.number in reusable:
            grant["reusable"] = reusable[lease.number]
        if lease.case_id in health.get("crashing", ()):
            grant["alone"] = True
        grants[trace_id] = grant
    return grants


def _commit(
    conn: Connection,
    locked: _Locked,
    worker_id: str,
    offered: Sequence[Commit],
    traces: Mapping[str, codec.Encoded],
) -> dict[str, Fate]:
    """Store the results of the attempts that hold a lease. Return, by trace id, those that are not discarded."""
    experiment, health = locked.experiment, locked.experiment.health
    offers = [Offer(lease, commit) for commit in offered if (lease := locked.take_own(commit))]
    if offers:
        progress.settle(conn, experiment, offers)
        exclusions.note_loaded(health, worker_id)
    for _, commit in offers:
        if experiment.trials > 1 and commit["marks"]["outcome"] == "crashed":
            sickness.note_crash(health, commit["case_id"])
    to_store, kept = provisional.screen(conn, experiment, worker_id, offers, locked.moment)
    fates: dict[str, Fate] = {commit["trace_id"]: "stored" for _, commit in [*to_store, *kept]}
    if others := [commit["case_id"] for commit in offered if commit["trace_id"] not in fates]:
        c = schema.results.c
        stored = select(c.trace_id).where(c.experiment_key == experiment.key, c.case_id.in_(others))
        earlier = [row[0] for row in later(conn, stored)()] + [one.trace_id for one in sickness.held(health)]
        for trace_id in earlier:
            fates.setdefault(trace_id, "repeated")
    settled = {commit["trace_id"] for _, commit in offers}
    spent_more = tally.add_superseded(
        experiment.tally,
        [
            discarded(commit) if trace_id in settled else tally.Spending(trace_id, commit.get("paid", Paid()))
            for commit in offered
            if (trace_id := commit["trace_id"]) not in fates
        ],
    )
    locked.is_unsaved |= bool(offers or spent_more)
    if to_store:
        finished = [new_result(one, traces[one.commit["trace_id"]], locked.moment) for one in to_store]
        locked.stopped |= store_results(conn, experiment, finished)
        locked.is_unsaved, locked.has_results = False, True
    return fates


def discarded(offered: Commit) -> tally.Spending:
    """Return what a result accounted for that held its lease, and is not to be stored."""
    return tally.Spending(offered["trace_id"], Paid._make(offered.get("accounted", Paid())))


def _keep_figures(conn: Connection, locked: _Locked) -> None:
    """Store the tally and the health of an experiment, and hold it to its cost cap."""
    experiment = locked.experiment
    current = experiments.get(conn, experiment.id) if locked.stopped or locked.has_results else experiment
    if current.status == "running":
        experiments.change(conn, experiment, tally=experiment.tally, health=experiment.health)
        locked.stopped |= lifecycle.hold_to_max_cost(conn, current._replace(tally=experiment.tally))


def trace_of(commit: Commit) -> codec.Encoded:
    return codec.encode_commit(commit["spans"], commit["evidence"])


def new_result(offer: Offer, trace: codec.Encoded, moment: float) -> NewResult:
    lease, commit = offer
    return NewResult(
        result_of(lease, commit["marks"], commit["evidence"], moment), trace, commit["score_owners"]
    )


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
    copying.count_carried(conn, experiment, finished)
    results.add(conn, experiment.key, experiment.tally, finished)
    conn.execute(_END, {"key": experiment.key, "numbers": numbers})
    experiments.change(conn, experiment, done=done, tally=experiment.tally, health=experiment.health)
    capped = lifecycle.hold_to_max_cost(conn, experiment._replace(done=done))
    blind = unpriced.pause_if_blind(conn, experiment, (new.row.marks for new in finished))
    if experiment.required_plan.get("early_abort", True) and (
        failure := _early_abort(conn, experiment, finished)
    ):
        lifecycle.fail(conn, experiment, failure)
        return True
    return capped or blind


def _early_abort(
    conn: Connection, experiment: ExperimentRow, finished: Sequence[NewResult]
) -> Failure | None:
    """Return the failure of an experiment whose first cases have all failed alike, now that these have too."""
    # The last of them to end is a failure too, so a commit without one need not look.
    if not (failed := {new.row.number for new in finished if new.row.marks["outcome"] != "ok"}):
        return None
    order = experiment.order
    per_case = 1 if order else experiment.trials
    needed, outcomes = policy.early_abort_trials(per_case), experiment.tally["outcomes"]
    if experiment.done + len(finished) - outcomes.get("ok", 0) < needed or needed >= experiment.total:
        return None
    stretches = [range(n, n + 1) for n in order.numbers(range(needed))] if order else [range(needed)]
    if not any(number in stretch for number in failed for stretch in stretches):
        return None
    first = [trial for stretch in stretches for trial in results.measurements(conn, experiment.key, stretch)]
    return policy.early_abort(first, per_case)


def _release(conn: Connection, locked: _Locked, worker_id: str, releases: Sequence[Release]) -> None:
    experiment, moment = locked.experiment, locked.moment
    for release in releases:
        if (lease := locked.take_own(release)) is None:
            continue
        change = {"state": "due", "attempt": lease.attempt - 1, "trace_id": None}
        conn.execute(_CHANGE, {"key": experiment.key, "trial_number": lease.number, **change})
        if trouble := release.get("trouble"):
            tried_s = moment - (lease.claimed_at or moment)
            exclusions.note_trouble(experiment.health, worker_id, trouble, tried_s, moment, lease_s(conn))
            locked.is_unsaved = True
        if reason := release.get("provider_away"):
            probing.pause(conn, experiments.get(conn, experiment.id), reason, moment, lease_s(conn))
            locked.stopped = True
