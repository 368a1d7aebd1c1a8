"""Clearing deleted rows out of a store's files.

SQLite leaves old copies of a row in free pages, in the gaps of used ones and in its log, even under `secure_delete`.
Only rewriting the file is sure to remove them all. PostgreSQL frees the space, and overwrites it in its own time.
"""

from sqlalchemy import Connection, exc

from evalfleet_registry.refusals import Refusal
from evalfleet_registry.store.db.database import Database


class NotScrubbed(Refusal):
    """The file could not be rewritten now. That stays owed."""

    status, code = 423, "not_scrubbed"


def owe(conn: Connection) -> None:
    """Note, in the transaction that deletes, that a scrub is due. The note outlasts a crash before it."""
    if conn.dialect.name == "sqlite":
        conn.exec_driver_sql(f"PRAGMA user_version = {_owed(conn) + 1}")


def scrub(database: Database) -> None:
    if database.file is None:
        return database.maintain("VACUUM (ANALYZE, SKIP_LOCKED)")  # Its statistics hold samples of the rows.
    with database.read() as conn:
        if not (owed := _owed(conn)):
            return None
    try:
        with database.engine.connect() as conn:
            conn.exec_driver_sql("VACUUM")
            is_busy = conn.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
    except exc.OperationalError as error:
        raise NotScrubbed(f"{database.file} could not be rewritten: {error.orig}.") from None
    if is_busy:
        raise NotScrubbed(f"The log of {database.file} could not be emptied, since a long read is under way.")
    with database.write() as conn:
        if _owed(conn) == owed:
            conn.exec_driver_sql("PRAGMA user_version = 0")
    return None


def _owed(conn: Connection) -> int:
    return int(conn.exec_driver_sql("PRAGMA user_version").scalar_one())
