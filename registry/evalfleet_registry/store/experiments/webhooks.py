"""An outbox: the transaction that ends an experiment records that its webhook is owed."""

from sqlalchemy import Connection, delete, func, select, update

from evalfleet_registry.store.db.database import Database, now, upsert
from evalfleet_registry.store.schema import webhooks

CLAIM_S = 60.0
"""How long other senders leave a claimed webhook alone, before they take its sender for dead."""

_ENABLED = "evalfleet_webhooks"


def enable(database: Database) -> None:
    """Owe a webhook for each experiment that ends through `database` from now on."""
    database.engine.update_execution_options(**{_ENABLED: True})


def owe(conn: Connection, experiment_id: str) -> None:
    if conn.get_execution_options().get(_ENABLED):
        moment = now(conn)
        row = {"experiment_id": experiment_id, "attempts": 0, "created_at": moment, "due_at": moment}
        conn.execute(upsert(conn, webhooks).values(row).on_conflict_do_nothing())


def next_due_in_s(conn: Connection) -> float | None:
    due_at = conn.scalar(select(func.min(webhooks.c.due_at)))
    return None if due_at is None else due_at - now(conn)


def claim(conn: Connection) -> tuple[str, int, float] | None:
    """Take the longest overdue. Return its experiment's id, this attempt's number and its age in seconds."""
    moment = now(conn)
    due = select(webhooks).where(webhooks.c.due_at <= moment).order_by(webhooks.c.due_at)
    row = conn.execute(due.limit(1).with_for_update(skip_locked=True)).first()
    if row is None:
        return None
    claimed = update(webhooks).where(webhooks.c.experiment_id == row.experiment_id)
    conn.execute(claimed.values(attempts=row.attempts + 1, due_at=moment + CLAIM_S))
    return row.experiment_id, row.attempts + 1, moment - row.created_at


def postpone(conn: Connection, experiment_id: str, delay_s: float) -> None:
    owed = update(webhooks).where(webhooks.c.experiment_id == experiment_id)
    conn.execute(owed.values(due_at=now(conn) + delay_s))


def settle(conn: Connection, experiment_id: str) -> None:
    conn.execute(delete(webhooks).where(webhooks.c.experiment_id == experiment_id))
