"""A suite's changes of state."""

import re

from sqlalchemy import Connection

from evalfleet_registry.refusals import Conflict, Invalid
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database, now, upsert
from evalfleet_registry.store.experiments import deletion, webhooks
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling import lifecycle
from evalfleet_registry.store.suites import rows as suites
from evalfleet_registry.store.suites.rows import SuiteRow


def create(conn: Connection, workspace_id: str, suite_id: str) -> None:
    if not re.fullmatch(r"suite_[0-9a-z]{26}", suite_id):
        raise Invalid("A suite's id is `suite_` and 26 lower-case letters and digits.")
    row = SuiteRow(suite_id, workspace_id, now(conn), sealed=False, announced=False, verdict=None)
    conn.execute(upsert(conn, schema.suites).values(row._asdict()).on_conflict_do_nothing())


def seal(conn: Connection, suite: SuiteRow) -> None:
    """Let the suite's experiments be dispatched, if each has all its cases."""
    rows = suites.everything(conn, suite.id)
    if not (suite.sealed or (rows and all(row.sealed for row in rows))):
        raise Conflict(f"{suite.id} lacks some of its experiments or their cases.")
    suites.change(conn, suite, sealed=True)


def pause(conn: Connection, suite: SuiteRow, reason: str) -> None:
    """Pause every experiment at once. An earlier reason stays, unless that pause would end by itself."""
    # Locked in the order in which a worker's sync locks them.
    for experiment_id in sorted(row.id for row in suites.everything(conn, suite.id, "running")):
        row = experiments.get(conn, experiment_id, lock=True)
        if row.status == "running" and row.pause_kind in (None, "provider"):
            lifecycle.pause(conn, row, reason)


def cancel(database: Database, workspace_id: str, suite_id: str, reason: str) -> None:
    """End every experiment that has not ended. All are paused first, so that none begins meanwhile."""
    with database.write() as conn:
        pause(conn, suites.get(conn, suite_id, workspace_id, lock=True), reason)
        running = suites.everything(conn, suite_id, "running")
    for row in running:
        lifecycle.end(database, workspace_id, row.id, {"reason": reason, "case_ids": []})


def remove(database: Database, workspace_id: str, suite_id: str) -> None:
    """Delete an ended suite with its experiments, unless any of them is still needed."""
    with database.read() as conn:
        rows = suites.everything(conn, suites.get(conn, suite_id, workspace_id).id)
    rows = [row for row in rows if not row.parent_id]  # Fresh trials go with their experiment.
    for row in rows:
        deletion.plan(database, workspace_id, row.id)
    for row in reversed(rows):
        deletion.remove(database, workspace_id, row.id)
    with database.write() as conn:
        suites.remove_if_empty(conn, suite_id)


def owe_webhook_if_ended(conn: Connection, suite_id: str) -> None:
    """Owe the suite's one webhook. It is asked after each experiment's end is committed, so the last one's finds it."""
    suite = suites.get(conn, suite_id, lock=True)
    if suite.sealed and not (suite.announced or suites.everything(conn, suite_id, "running")):
        suites.change(conn, suite, announced=True)
        webhooks.owe(conn, suite_id)
