"""Dispatching a suite: its experiments go through one window, in order.

The next begins as soon as the last trial of the one before is sent, so no slot waits for a straggler. Each experiment
with trials out needs a runner of its own, so only a few may have any.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import func, select, update

from evalfleet_core.gates.stopping.looks import Looks
from evalfleet_core.model.experiments import Dispatch, PauseKind
from evalfleet_core.model.working import BEATS_PER_LEASE
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database, now
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import dispatch, lifecycle, policy, stalls, workers
from evalfleet_registry.store.schema import leases
from evalfleet_registry.store.suites import rows as suites

FEW_OPEN = 8
"""How many experiments may have trials out at once, unless the pool is large."""
_SLOTS_PER_OPEN = 8
_HELD_UP_SHARE = 4
"""An experiment that is held up keeps one slot in this many, while others have trials to run."""
_HOLDING_UP = "provider", "no_able_worker"


class _Brief(NamedTuple):
    """The few columns that are read of every running experiment, at each dispatch."""

    key: int
    id: str
    driver_id: str
    total: int
    done: int
    next_number: int
    paused: str | None
    pause_kind: PauseKind | None
    max_cost_usd: float | None
    driven_at: float
    looks: Looks | None

    @property
    def trials_left(self) -> int:
        return (self.looks["until"] if self.looks else self.total) - self.done

    @classmethod
    def of(cls, row: ExperimentRow) -> "_Brief":
        return cls._make(getattr(row, name) for name in cls._fields)


class _Place(NamedTuple):
    """A running experiment's place in the queue."""

    row: _Brief
    out: int
    """Its trials that are sent or running."""
    unsent: int
    """Those that wait to be sent. One that is paused has none."""
    held_up: bool


def take_due(
    database: Database,
    workspace_id: str,
    suite_id: str,
    driver_id: str,
    broker_error: str | None = None,
    watched: Collection[str] = (),
) -> list[Dispatch]:
    """Dispatch each experiment that is under way, and begin those that there is room for.

    While any can go on, the answer has one that can. It also has the `watched`, so that the driver sees them stop.
    """
    places, slots = _queue(database, workspace_id, suite_id, driver_id)
    may_open = max(FEW_OPEN, slots // _SLOTS_PER_OPEN) - sum(bool(place.out) for place in places)
    waiting = [place.row.id for place in places if place.unsent]
    dues: dict[str, Dispatch] = {}
    is_full = False
    for row, out, unsent, held_up in places:
        if unsent:
            waiting.remove(row.id)
        if unsent and not out:
            # Those that were open may all have stopped since they were counted.
            if is_full or (may_open <= 0 and any(map(_goes_on, dues.values()))):
                continue
            may_open -= 1
        elif not (out or row.paused is None or row.pause_kind == "provider"):
            continue
        most_out = max(1, slots // _HELD_UP_SHARE) if held_up and waiting else None
        due = dues[row.id] = dispatch.take_due(
            database, workspace_id, row.id, driver_id, broker_error, most_out
        )
        if waiting:
            due["followed_by"] = waiting[0]
        is_full = is_full or (most_out is None and len(due["trials"]) < unsent and _goes_on(due))
    if unseen := [one for one in watched if one not in dues]:
        with database.read() as conn:
            rows = listing.remaining(conn, unseen)
        dues |= {row.id: _at_rest(row) for row in rows if row.suite_id == suite_id}
    return list(dues.values())


def _goes_on(due: Dispatch) -> bool:
    return due["experiment"]["status"] == "running" and due["experiment"]["paused"] is None


def _at_rest(row: ExperimentRow) -> Dispatch:
    return Dispatch(
        trials=[], shards=[], experiment=experiments.view(row), running=0, spare=0, workers=0, stall=None
    )


def _queue(database: Database, workspace_id: str, suite_id: str, driver_id: str) -> tuple[list[_Place], int]:
    """Return the running experiments that are this driver's, and the slots that they may use."""
    with database.read() as conn:
        if not suites.get(conn, suite_id, workspace_id).sealed:
            return [], 0
        c = schema.experiments.c
        query = select(*c[_Brief._fields]).where(c.suite_id == suite_id, c.status == "running", c.sealed)
        running = list(map(_Brief._make, conn.execute(query.order_by(c.key))))
        rows = [row for row in running if row.driver_id == driver_id]
        if running and not rows:
            raise Conflict(f"Another process has taken over {suite_id}.", "taken_over")
        by_state = leases.c.experiment_key, leases.c.state
        counted = conn.execute(select(*by_state, func.count()).group_by(*by_state))
        states = Counter({(key, state): count for key, state, count in counted})
        moment = now(conn)
        serving = workers.live(conn, workers.offering(conn, driver_id)(), moment)
        capped = [row for row in rows if row.paused is None and row.max_cost_usd is not None]
        cost_usd = suites.cost_usd(conn, experiments.get(conn, capped[0].id)) if capped else 0
        begun = listing.remaining(conn, [row.id for row in rows if row.next_number and row.paused is None])
    found = {row.key: stalls.find(row, serving, moment, database.lease_s) for row in begun}
    held_up = {key for key, stall in found.items() if stall and stall["kind"] in _HOLDING_UP}
    if over := [row for row in capped if policy.cost_pause(cost_usd, row.max_cost_usd, row.trials_left)]:
        paused = _hold_to_max_cost(database, over)
        rows = [paused.get(row.id, row) for row in rows]
    _note_driven(database, rows, moment)
    places = []
    for row in rows:
        out = states[row.key, "sent"] + states[row.key, "leased"]
        unsent = row.trials_left - out - states[row.key, "provisional"] if row.paused is None else 0
        places.append(_Place(row, out, max(0, unsent), row.key in held_up))
    return places, sum(worker.slots for worker in serving)


def _hold_to_max_cost(database: Database, rows: Sequence[_Brief]) -> dict[str, _Brief]:
    """Pause those that have stored no result since the suite reached its cap, and return them as they now are."""
    changed = {}
    for row in rows:
        with database.write() as conn:
            if (locked := experiments.get(conn, row.id, lock=True)).status == "running":
                lifecycle.hold_to_max_cost(conn, locked)
            changed[row.id] = _Brief.of(experiments.get(conn, row.id))
    return changed


def _note_driven(database: Database, rows: Sequence[_Brief], moment: float) -> None:
    """Keep those that await their turn from looking as if nobody drove them."""
    stale_at = moment - 2 * database.lease_s / BEATS_PER_LEASE
    if stale := [row.key for row in rows if row.paused is None and row.driven_at < stale_at]:
        key = schema.experiments.c.key
        free = select(key).where(key.in_(stale)).with_for_update(skip_locked=True)
        with database.write() as conn:
            conn.execute(update(schema.experiments).where(key.in_(free)).values(driven_at=moment))
