"""Connections and transactions, and all that differs between SQLite and PostgreSQL."""

import fcntl
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sqlalchemy import URL, Engine, Select, Table, create_engine, event, exc, make_url
from sqlalchemy import Connection as Connection  # Outside the store it is only a handle to pass on.

from evalfleet_core.base.batches import batched
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import DEFAULT_LEASE_S
from evalfleet_registry.refusals import Refusal

if TYPE_CHECKING:
    import psycopg
    from sqlalchemy.dialects.sqlite import Insert

_NOW = {
    "sqlite": "SELECT (julianday('now') - 2440587.5) * 86400.0",
    "postgresql": "SELECT extract(epoch FROM clock_timestamp())::float8",
}
_SCHEMA_LOCK = 0x6576616C
_PREPARED_STATEMENTS = 40
PAGE_BYTES = 8_000_000
_NO_ROOM = {"SQLITE_FULL", "SQLITE_IOERR_SHMSIZE", "53100"}
"""SQLite's error names, and PostgreSQL's SQLSTATE."""
STORE_ERRORS = (exc.StatementError, exc.TimeoutError, OverflowError, UnicodeEncodeError)
"""What a statement may raise. `outage_cause` and `is_unstorable` say which of them are no bug of ours."""


class DiskFull(Refusal):
    """A write found no room on the store's disk."""

    status, code = 507, "disk_full"


class Database:
    """A store's connections. Every statement runs in a transaction that `read`, `write` or `alter` opens."""

    def __init__(self, url: str, lease_s: float = DEFAULT_LEASE_S) -> None:
        parsed = _parse(url)
        self.location = parsed.render_as_string(hide_password=True).partition("?")[0]
        self.file = Path(parsed.database or "") if parsed.get_backend_name() == "sqlite" else None
        self.engine = _sqlite(parsed) if self.file else _postgresql(parsed)
        self.engine.update_execution_options(evalfleet_lease_s=lease_s)
        # SQLite has one writer, and makes the others poll. A lock hands over at once.
        self._turn: AbstractContextManager[Any] = threading.Lock() if self.file else nullcontext()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self.engine.begin() as conn:
            if self.file:
                conn.exec_driver_sql("BEGIN")
            yield conn

    @contextmanager
    def write(self) -> Iterator[Connection]:
        try:
            with self._turn, self.engine.begin() as conn:
                if self.file:
                    conn.exec_driver_sql("BEGIN IMMEDIATE")
                yield conn
        except exc.OperationalError as error:
            if getattr(error.orig, "sqlite_errorname" if self.file else "sqlstate", None) in _NO_ROOM:
                raise DiskFull(f"The store's disk is full ({self.location}). Make room on it.") from error
            raise

    @contextmanager
    def alter(self) -> Iterator[Connection]:
        """Open a transaction in which to change the schema, which one process at a time may do."""
        if self.file is None:
            with self.write() as conn:
                conn.exec_driver_sql("SET LOCAL lock_timeout = 0")
                conn.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
                yield conn
            return
        with self.file.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with self.engine.connect() as conn:
                # It lets `prune` shrink the file a little at a time, and only a new file can be given it.
                conn.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
                conn.exec_driver_sql("PRAGMA journal_mode = WAL")
            with self.write() as conn:
                yield conn

    def maintain(self, statement: str) -> None:
        """Run a statement that no transaction may hold, such as VACUUM."""
        with self.engine.connect() as conn:
            if self.file is None:
                conn.execution_options(isolation_level="AUTOCOMMIT")
            conn.exec_driver_sql(statement)

    def close(self) -> None:
        self.engine.dispose()


def now(conn: Connection) -> float:
    """Read the database's clock, which every registry process shares."""
    return float(conn.exec_driver_sql(_NOW[conn.dialect.name]).scalar_one())


def lease_s(conn: Connection) -> float:
    """Return how long a lease lasts, as the store was told when it was opened."""
    return float(conn.get_execution_options()["evalfleet_lease_s"])


def upsert(conn: Connection, table: Table) -> "Insert":
    """Begin an INSERT with `on_conflict_do_nothing` and `on_conflict_do_update`, which both dialects spell alike."""
    return cast("Insert", import_module(f"sqlalchemy.dialects.{conn.dialect.name}").insert(table))


def first_page(conn: Connection, sizes: "Select[Any, Any]", limit: int) -> tuple[list[Any], Any]:
    """From a query of keys and sizes, return the keys that fit a page, and the last of them if more follow."""
    rows = conn.execute(sizes.limit(limit + 1)).all()
    keys = [key for key, _ in next(batched(rows, lambda row: row[1], PAGE_BYTES, limit), [])]
    return keys, keys[-1] if len(rows) > len(keys) else None


def outage_cause(error: Exception) -> str | None:
    """Return one line on why the store is unavailable, or None if the error means something else."""
    if isinstance(error, exc.OperationalError | exc.InterfaceError | exc.InternalError | exc.TimeoutError):
        return str(getattr(error, "orig", error)).partition("\n")[0]
    return None


def is_unstorable(error: Exception) -> bool:
    """Say whether the error comes of a value that the store cannot take."""
    cause = getattr(error, "orig", error)
    return isinstance(error, exc.DataError) or isinstance(cause, ValueError | OverflowError)


def _parse(url: str) -> URL:
    try:
        parsed = make_url(url)
        if parsed.get_backend_name() in ("postgres", "postgresql"):
            return parsed.set(drivername="postgresql+psycopg")
        if parsed.get_backend_name() == "sqlite" and parsed.database not in (None, "", ":memory:"):
            return parsed
    except (exc.ArgumentError, ValueError):
        pass
    raise InputError(
        "EVALFLEET_DATABASE_URL must look like postgresql://USER@HOST/DATABASE or sqlite:///FILE."
    )


def _sqlite(url: URL) -> Engine:
    # The driver's own transaction handling is off, because it cannot begin one as a writer.
    engine = create_engine(url, connect_args={"isolation_level": None, "timeout": 25}, max_overflow=-1)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    return engine


def _postgresql(url: URL) -> Engine:
    # The timeouts keep a frozen registry process from holding its locks against the others.
    options = "-c idle_in_transaction_session_timeout=20s -c lock_timeout=25s"
    try:
        engine = create_engine(
            url,
            connect_args={"connect_timeout": 5, "options": f"{options} {url.query.get('options', '')}"},
            pool_size=10,
            max_overflow=10,
            pool_use_lifo=True,
        )
    except ImportError:
        raise InputError("PostgreSQL needs psycopg: pip install 'psycopg[binary]'.") from None

    @event.listens_for(engine, "connect")
    def configure(connection: "psycopg.Connection", _: object) -> None:
        # Each length of an IN list is a statement of its own, and the server keeps a plan for every one.
        connection.prepared_max = _PREPARED_STATEMENTS

    return engine
