"""An experiment that waits for its fresh trials. What would keep them from ever ending makes them fail instead."""

from collections.abc import Sequence

from sqlalchemy import Connection

from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.fresh.drawing import OUT_OF_BUDGET
from evalfleet_registry.store.scheduling import lifecycle

_HOPELESS = "cost_cap", "unknown_price", "no_able_worker", "outdated_scorers"


def give_up_if_hopeless(conn: Connection, batches: Sequence[ExperimentRow]) -> list[ExperimentRow]:
    """Fail the running ones among batches that were drawn together, if one cannot end. Return those that go on."""
    running = [row for row in batches if row.status == "running"]
    hopeless = [row for row in running if row.pause_kind in _HOPELESS]
    if not (hopeless or any(row.failure for row in batches)):
        return running
    for row in sorted(running, key=lambda row: row not in hopeless):
        reason = OUT_OF_BUDGET if row.pause_kind == "cost_cap" else row.paused if row in hopeless else None
        if (locked := experiments.get(conn, row.id, lock=True)).status == "running":
            lifecycle.fail(
                conn, locked, {"reason": reason or "The other side could not run.", "case_ids": []}
            )
    return []


def goes_on(conn: Connection, parent: ExperimentRow, batches: Sequence[ExperimentRow]) -> list[str]:
    """Return the ids of the locked parent's fresh trials that have yet to end. It is paused while they are."""
    running = give_up_if_hopeless(conn, batches)
    paused = next((row for row in running if row.paused is not None), None)
    if paused and paused.paused and paused.pause_kind and parent.paused is None:
        experiments.change(conn, parent, paused=paused.paused, pause_kind=paused.pause_kind, probe=None)
    elif parent.pause_kind == "provider" and not paused:
        experiments.change(conn, parent, paused=None, pause_kind=None)
    if running and parent.finalizer_expires_at:  # So that it is launched again as soon as they end.
        experiments.change(conn, parent, finalizer_expires_at=0)
    return [row.id for row in running]
