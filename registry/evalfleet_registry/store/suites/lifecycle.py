"""A suite's changes of state."""

import re

from sqlalchemy import Connection

from evalfleet_registry.refusals import Conflict, Invalid
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import now, upsert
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
