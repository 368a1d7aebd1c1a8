"""Finding, locking and describing experiments."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from sqlalchemy import Connection, bindparam, func, select, update

from evalfleet_core.analysis.scores import Scores
from evalfleet_core.analysis.summary import summarize
from evalfleet_core.fresh.model import Explanation
from evalfleet_core.gates.baselines import AnchorRun
from evalfleet_core.gates.stopping.looks import Looks
from evalfleet_core.gates.stopping.order import Order
from evalfleet_core.model.experiments import Experiment, Failure, PauseKind, PinnedScorer, Plan, ProviderWait
from evalfleet_core.model.scalars import Driver, Status
from evalfleet_core.model.summary import Summary
from evalfleet_core.model.verdict import Verdict
from evalfleet_core.secrets.config import masked
from evalfleet_core.suites.model import names_a_suite
from evalfleet_core.traces.paid import Paid
from evalfleet_registry.refusals import Conflict, Invalid, NotFound
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.db.database import later
from evalfleet_registry.store.experiments import packages, results, tally
from evalfleet_registry.store.experiments.tally import Sums
from evalfleet_registry.store.health import exclusions
from evalfleet_registry.store.health.state import Health
from evalfleet_registry.store.schema import experiments, leases, suites


class Standing(TypedDict):
    """Whether a completed run may be `previous`, and the anchor that it then hands on."""

    eligible: bool
    anchor: list[str]
    accepted_at: NotRequired[float]
    accepted_after_key: NotRequired[int]
    """The last experiment's key at that time. An accepted run counts as later than that one."""


class ExperimentRow(NamedTuple):
    """An experiment as the store holds it: the columns of `schema.experiments`, in their order."""

    key: int
    id: str
    workspace_id: str
    name: str
    envelope: dict[str, Any] | None
    archived: bool
    created_at: float
    updated_at: float
    title: str
    status: Status
    config: dict[str, Any]
    summary: Summary | None
    reported_summary: dict[str, Any] | None
    finished_at: float | None
    pruned_at: float | None
    subject_kind: str | None
    subject_id: str | None
    baseline_experiment_id: str | None
    dataset_id: str | None
    dataset_revision: int | None
    driver: Driver
    driver_id: str | None
    plan: Plan | None
    scorers: list[PinnedScorer]
    concurrency: int | None
    max_cost_usd: float | None
    sealed: bool
    paused: str | None
    failure: Failure | None
    total: int
    done: int
    tally: Sums
    next_number: int
    finalizer_expires_at: float
    pause_kind: PauseKind | None
    verdict: Verdict | None
    standing: Standing | None
    driven_at: float
    broker_error: str | None
    finalizer_tries: int
    finalizer_error: str | None
    health: Health
    provider_wait: ProviderWait | None
    provider_wait_at: float
    probe: dict[str, Any] | None
    suite_id: str | None
    looks: Looks | None
    parent_id: str | None
    explanation: Explanation | None

    @classmethod
    def of(cls, row: Sequence[Any]) -> "ExperimentRow":
        """Give its type to a row of all the table's columns. A secret that an earlier release stored is masked."""
        found = cls._make(row)
        return found._replace(config=masked(found.config)) if found.config else found

    @property
    def trials(self) -> int:
        """How many times it runs each case."""
        return self.plan["trials"] if self.plan else 1

    @property
    def trials_left(self) -> int:
        """How many trials lack a result, up to its next look if it has one. One that stopped early has none left."""
        return (self.looks["until"] if self.looks else self.total) - self.done

    @property
    def awaits_look(self) -> bool:
        return bool(self.looks and "stopped" not in self.looks and self.is_sample and not self.trials_left)

    @property
    def is_sample(self) -> bool:
        """Whether it may stop early or has, so that its results are scattered over its cases."""
        return self.looks is not None and self.done < self.total

    @property
    def order(self) -> Order | None:
        """The order of its trials, unless that is the order of their numbers."""
        return Order.of(self.required_plan, self.total) if self.looks else None

    @property
    def scores(self) -> Scores:
        return tally.scores(self.tally, self.scorers)

    @property
    def in_anchor(self) -> AnchorRun:
        return AnchorRun(self.id, self.scores, self.done // self.trials)

    @property
    def required_plan(self) -> Plan:
        """The plan, for work that cannot be done on an outside harness's experiment, which has none."""
        if self.plan is None:
            raise Conflict(f"{self.id} is run by an outside harness, and only that harness can drive it.")
        return self.plan


_PREFIX = "experiment_"
_BY_ID = select(experiments).where(experiments.c.id == bindparam("id"))
KEY_OF_ID = select(experiments.c.key).where(experiments.c.id == bindparam("id")).scalar_subquery()
"""For a query that travels with the one for the experiment's row, and so before its key is known."""
_LOCKED = _BY_ID.with_for_update()
_CHANGE = update(experiments).where(experiments.c.key == bindparam("experiment_key"))
_ON_THE_FLEET = (
    select(experiments.c.key, experiments.c.workspace_id, func.coalesce(suites.c.id, experiments.c.id))
    .outerjoin_from(experiments, suites, experiments.c.suite_id == suites.c.id)
    .where(suites.c.id.is_(None) | suites.c.sealed)
    .where(experiments.c.status == "running", experiments.c.driver == "fleet")
    .where(experiments.c.sealed, experiments.c.paused.is_(None) | (experiments.c.pause_kind == "provider"))
    .order_by(experiments.c.key)
)


def get(
    conn: Connection, experiment_id: str, workspace_id: str | None = None, *, lock: bool = False
) -> ExperimentRow:
    """Return an experiment. Whoever changes its leases or results first takes `lock`, for the whole transaction."""
    return get_later(conn, experiment_id, workspace_id, lock=lock)()


def get_later(
    conn: Connection, experiment_id: str, workspace_id: str | None = None, *, lock: bool = False
) -> Callable[[], ExperimentRow]:
    rows = later(conn, _LOCKED if lock else _BY_ID, {"id": experiment_id})

    def experiment() -> ExperimentRow:
        found = next(map(ExperimentRow.of, rows()), None)
        if found is None or workspace_id not in (None, found.workspace_id):
            raise NotFound(f"There is no experiment {experiment_id!r}.")
        return found

    return experiment


def find(conn: Connection, workspace_id: str, reference: str) -> ExperimentRow:
    """Find an experiment by id, by a unique prefix of one (with or without `experiment_`), or `latest`."""
    with suppress(NotFound):  # An id still finds one that is archived, such as a pinned baseline.
        return get(conn, reference, workspace_id)
    if names_a_suite(reference):
        raise Invalid(
            f"{reference} is a suite, and this takes one experiment. "
            f"`evalfleet show {reference}` lists the suite's."
        )
    newest_first = artifacts.visible(experiments, workspace_id).order_by(experiments.c.key.desc())
    if reference == "latest":
        rows = conn.execute(newest_first.limit(1)).all()
    else:
        prefix = reference if reference.startswith(_PREFIX) else _PREFIX + reference
        matches = newest_first.where(experiments.c.id.startswith(prefix, autoescape=True))
        rows = conn.execute(matches.limit(3)).all() if reference else []
    if not rows:
        raise NotFound(f"No experiment matches {reference!r} in {workspace_id}. `evalfleet list` shows them.")
    if len(rows) > 1:
        raise Invalid(f"{reference!r} matches several experiments: {', '.join(row.id for row in rows)}.")
    return ExperimentRow.of(rows[0])


def on_the_fleet(conn: Connection) -> Callable[[], dict[int, tuple[str, str]]]:
    """Read `later`, by key, the workspace and id of each experiment that the standing fleet should be running.

    One that is in a suite has the suite's id, since that is what is driven.
    """
    rows = later(conn, _ON_THE_FLEET)
    return lambda: {key: (workspace_id, experiment_id) for key, workspace_id, experiment_id in rows()}


def change(conn: Connection, experiment: ExperimentRow, **values: Any) -> None:
    conn.execute(_CHANGE, {"experiment_key": experiment.key, **values})


def require_running(experiment: ExperimentRow) -> None:
    if experiment.status != "running":
        detail = f"{experiment.id} is {experiment.status}, and can no longer change."
        raise Conflict(detail, "experiment_frozen")


def derive_summary(conn: Connection, experiment: ExperimentRow) -> Summary:
    summary = summarize(results.measurements(conn, experiment.key), experiment.scores)
    packages.add_differences(conn, experiment.key, summary)
    return cast(Summary, summary | beside_results(conn, experiment))


def beside_results(conn: Connection, experiment: ExperimentRow) -> dict[str, Any]:
    """Return the parts of the summary that the results cannot give."""
    stopped = experiment.looks.get("stopped") if experiment.looks else None
    return _superseded(conn, experiment) | ({"stopped_early": stopped} if stopped else {})


def _superseded(conn: Connection, experiment: ExperimentRow) -> dict[str, Any]:
    """Return the summary's `superseded_usage`, with what was paid for trials that wait for another attempt."""
    c = leases.c
    waiting = select(c.reported).where(c.experiment_key == experiment.key, c.state != "leased")
    reports = conn.scalars(waiting.where(c.reported.is_not(None))) if experiment.status == "running" else ()
    return tally.summary(experiment.tally, [Paid._make(reported["paid"]) for reported in reports])


def view(experiment: ExperimentRow, summary: Summary | None = None) -> Experiment:
    return {
        "experiment_id": experiment.id,
        "workspace_id": experiment.workspace_id,
        "suite_id": experiment.suite_id,
        "name": experiment.title,
        "status": experiment.status,
        "paused": experiment.paused,
        "pause_kind": experiment.pause_kind,
        "failure": experiment.failure,
        "verdict": experiment.verdict,
        "explanation": experiment.explanation,
        "accepted_at": experiment.standing.get("accepted_at") if experiment.standing else None,
        "progress": {"done": experiment.done, "total": experiment.total},
        "tally": tally.view(experiment.tally, experiment.scorers, experiment.summary),
        "summary": summary or experiment.summary,
        "config": experiment.config,
        "subject_kind": experiment.subject_kind,
        "subject_id": experiment.subject_id,
        "plan": experiment.plan,
        "scorers": experiment.scorers,
        "driver": experiment.driver,
        "driver_id": experiment.driver_id,
        "sealed": experiment.sealed,
        "max_cost_usd": experiment.max_cost_usd,
        "concurrency": experiment.concurrency,
        "started_at": experiment.created_at,
        "finished_at": experiment.finished_at,
        "excluded_workers": exclusions.listed(experiment.health),
    }


def view_with_summary(conn: Connection, experiment: ExperimentRow) -> Experiment:
    return view(experiment, experiment.summary or derive_summary(conn, experiment))
