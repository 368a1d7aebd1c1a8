"""Drawing fresh trials: each batch is an experiment, which the ordinary machinery runs.

A batch's id follows from what it is, so asking again finds it. That is all the state there is: whoever decides
starts over, and gets as far as the first batch that has yet to end.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, insert, literal, select

from evalfleet_core.base.values import clip, to_json
from evalfleet_core.fresh.model import Spent
from evalfleet_core.fresh.trials import Batch, CannotRun, DoesNotLoad, Drawn
from evalfleet_core.model.experiments import Plan, Takeover
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database, now
from evalfleet_registry.store.experiments import listing, results, snapshots, tally
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.fresh.sides import Pair, Pinned
from evalfleet_registry.store.suites import rows as suites

OUT_OF_BUDGET = "They would cost more than --max-cost allows."
_REASON_CHARS = 600


class Pending(Exception):
    """Fresh trials are stored, and must be run before anything can be decided."""

    def __init__(self, experiment_ids: list[str]) -> None:
        self.experiment_ids = experiment_ids


class Apart(NamedTuple):
    """How fresh trials run whose experiment has ended. Those of a running one run as it does."""

    driver: Takeover
    left_usd: float | None
    is_for_all: bool
    """Whether `left_usd` has to cover the batches that have already run too."""


class Drawer:
    """The `Draw` of one confirmation or explanation, which `purpose` tells from any other."""

    def __init__(
        self, database: Database, parent: ExperimentRow, pair: Pair, purpose: str, apart: Apart | None = None
    ) -> None:
        self._database, self._parent, self._pair = database, parent, pair
        self._purpose, self._apart = purpose, apart
        self.used: list[ExperimentRow] = []

    def __call__(self, batches: Sequence[Batch]) -> list[Drawn]:
        ids = [self._id(batch) for batch in batches]
        with self._database.read() as conn:
            rows = listing.remaining(conn, ids)
        if len(rows) < len(ids):
            self._start(dict(zip(ids, batches, strict=True)), {row.id for row in rows})
            raise Pending(ids)
        if running := [row.id for row in rows if row.status == "running"]:
            raise Pending(running)
        self.used += rows
        if failed := [row for row in rows if row.failure]:
            raise _why_not(min(failed, key=lambda row: row.finished_at or 0))
        with self._database.read() as conn:
            return [_trials(conn, row) for row in rows]

    def spent(self) -> Spent:
        return {
            "trials": sum(row.done for row in self.used),
            "cost_usd": round(sum(row.tally.get("cost_usd", 0) for row in self.used), 12),
            "experiments": [row.id for row in self.used],
        }

    def _id(self, batch: Batch) -> str:
        named = to_json([self._parent.id, self._purpose, batch])
        return "experiment_" + hashlib.sha256(named.encode()).hexdigest()[:26]

    def _start(self, batches: dict[str, Batch], stored: set[str]) -> None:
        missing = {one: batch for one, batch in batches.items() if one not in stored}
        pinned = {one: self._pair.pinned(batch) for one, batch in missing.items()}
        with self._database.write() as conn:
            parent = experiments.get(conn, self._parent.id, lock=True)
            if not self._apart and parent.status != "running":
                return
            for row in listing.remaining(conn, missing):  # Another finalizer was quicker.
                del missing[row.id]
            cap_usd = self._cap_usd(conn, parent, sum(batch.size for batch in missing.values()))
            for one, batch in missing.items():
                self._insert(conn, parent, one, batch, pinned[one], cap_usd)
            if not self._apart:
                experiments.change(conn, parent, finalizer_tries=0, finalizer_error=None)

    def _cap_usd(self, conn: Connection, parent: ExperimentRow, trials: int) -> float | None:
        """Return the cap for new trials, and refuse them if the run's own cost says that they would pass it."""
        if self._apart is None:
            cap_usd, spent_usd = parent.max_cost_usd, suites.cost_usd(conn, parent)
        else:
            spent_usd = suites.family_cost_usd(conn, parent.id)
            before_usd = spent_usd - (self.spent()["cost_usd"] if self._apart.is_for_all else 0)
            cap_usd = None if self._apart.left_usd is None else before_usd + self._apart.left_usd
        expected_usd = trials * parent.tally.get("cost_usd", 0) / parent.total
        if (
            trials
            and cap_usd is not None
            and (spent_usd >= cap_usd or spent_usd + expected_usd > cap_usd + 1e-9)
        ):
            raise CannotRun(OUT_OF_BUDGET)
        return cap_usd

    def _insert(
        self,
        conn: Connection,
        parent: ExperimentRow,
        own_id: str,
        batch: Batch,
        pinned: Pinned,
        cap_usd: float | None,
    ) -> None:
        snapshots.use(conn, pinned.code["digest"])
        plan: Plan = {
            "trials": batch.trials,
            "verify_timeout_s": parent.required_plan["verify_timeout_s"],
            "budgets_cost": parent.required_plan.get("budgets_cost", False),
            "case_secrets": parent.required_plan.get("case_secrets", []),
            "cases_digest": own_id,
            "code": pinned.code,
            "early_abort": False,
            "recorded": True,
            "fresh": {"of": parent.id, "side": batch.side, "sources": pinned.sources},
        }
        sums = tally.empty(batch.trials, pinned.scorers)
        sums["paused_for"] = parent.tally.get("paused_for", [])
        driving: dict[str, object]
        if self._apart:
            driver = self._apart.driver
            driving = {
                "driver": driver["driver"],
                "driver_id": driver["driver_id"],
                "concurrency": driver["concurrency"],
            }
        else:
            shared = "driver", "driver_id", "concurrency", "suite_id", "paused", "pause_kind"
            driving = {name: getattr(parent, name) for name in shared}
        moment = now(conn)
        new = insert(
            schema.experiments
        ).values(
            id=own_id,
            name=own_id,
            workspace_id=parent.workspace_id,
            title=parent.title,
            parent_id=parent.id,
            archived=True,  # So only its id finds it: it is in no list, and is nobody's `latest` or `previous`.
            status="running",
            config=pinned.config,
            plan=plan,
            scorers=pinned.scorers,
            dataset_id=parent.dataset_id,
            dataset_revision=parent.dataset_revision,
            max_cost_usd=cap_usd,
            tally=sums,
            sealed=True,
            total=batch.size,
            created_at=moment,
            updated_at=moment,
            driven_at=moment,
            **driving,
        )
        key, c = conn.execute(new.returning(schema.experiments.c.key)).scalar_one(), schema.cases.c
        for position, case_id in enumerate(batch.case_ids):
            case = select(literal(key), literal(position), c.case_id, c.body, c.record_version_key)
            case = case.where(c.experiment_key == parent.key, c.case_id == case_id)
            conn.execute(insert(schema.cases).from_select(list(c), case))


def _trials(conn: Connection, row: ExperimentRow) -> Drawn:
    by_case = defaultdict(list)
    for case_id, trial in results.measurements(conn, row.key):
        by_case[case_id].append(trial)
    return by_case


def _why_not(row: ExperimentRow) -> CannotRun:
    assert row.failure is not None
    if (reason := row.failure["reason"]) == OUT_OF_BUDGET:
        return CannotRun(reason)
    # A traceback says what is wrong in its last line.
    first, *rest = reason.strip().splitlines() or [""]
    told = clip(
        " ".join([first, *[line for line in rest if not line.startswith((" ", "Traceback"))]]), _REASON_CHARS
    )
    whose = {"baseline": "The baseline's code", "candidate": "This run's code", "mixture": "It"}
    text = f"{whose[row.required_plan['fresh']['side']]} could not run. {told}"
    return DoesNotLoad(text) if row.health.get("load_failures") else CannotRun(text)
