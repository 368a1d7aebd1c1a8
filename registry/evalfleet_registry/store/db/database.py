"""Connections and transactions, and all that differs between SQLite and PostgreSQL."""

import fcntl
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sqlalchemy import (
    URL,
    Engine,
    Select,
    Table,
    TypeDecorator,
    create_engine,
    event,
    exc,
    literal_column,
    make_url,
    select,
)
from sqlalchemy import Connection as Connection  # Outside the store it is only a handle to pass on.

from evalfleet_core.base.batches import batched
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import DEFAULT_LEASE_S
from evalfleet_registry.refusals import Refusal

if TYPE_CHECKING:
    from sqlalchemy.dialects.sqlite import Insert

CLOCKS: "dict[str, Select[Any]]" = {
    "sqlite": select(literal_column("(julianday('now') - 2440587.5) * 86400.0")),
    "postgresql": select(literal_column("extract(epoch FROM clock_timestamp())::float8")),
}
_BYTES_PER_S = 4_000_000
"""How fast a store is sure to take in results."""
_SCHEMA_LOCK = 0x6576616C
PAGE_BYTES = 8_000_000
_MAX_REST_S = 0.5
_NO_ROOM = {"SQLITE_FULL", "SQLITE_IOERR_SHMSIZE", "53100"}
"""SQLite's error names, and PostgreSQL's SQLSTATE."""
STORE_ERRORS = (exc.StatementError, exc.TimeoutError, OverflowError, UnicodeEncodeError)
"""What a statement may raise. `outage_cause` and `is_unstorable` say which of them are no bug of ours."""
_UPDATES: "dict[tuple[str, ...], Insert]" = {}


class DiskFull(Refusal):
    """A write found no room on the store's disk."""

    status, code = 507, "disk_full"


class Database:
    """A store's connections. Every statement runs in a transaction that one of these methods opens."""

    def __init__(self, url: str, lease_s: float = DEFAULT_LEASE_S) -> None:
        parsed = _parse(url)
        self.location = parsed.render_as_string(hide_password=True).partition("?")[0]
        self.file = Path(parsed.database or "") if parsed.get_backend_name() == "sqlite" else None
        self.engine = _sqlite(parsed) if self.file else _postgresql(parsed)
        self.lease_s = lease_s
        self.engine.update_execution_options(evalfleet_lease_s=lease_s)
        # SQLite has one writer, and makes the others poll. A lock hands over at once.
        self._turn: AbstractContextManager[Any] = threading.Lock() if self.file else nullcontext()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self.engine.begin() as conn:
            if self.file:
                conn.exec_driver_sql("BEGIN")
            else:
                _postgres().begin(conn)
            yield conn

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self._writer() as conn:
            if self.file is None:
                _postgres().begin(conn)
            yield conn

    @contextmanager
    def schedule(self, size_bytes: int = 0) -> Iterator[Connection]:
        """Open a write that slots wait for, in as few round trips as can be. It stores about `size_bytes`.

        Reads that are asked for `later` travel together, and writes travel with the next read or with the commit.
        So a write has no row count, and its error comes late.
        """
        with self._writer() as conn:
            if self.file:
                yield conn
            else:
                _postgres().begin_in_trips(conn, size_bytes / _BYTES_PER_S)
                yield conn
                _postgres().send_held(conn, "COMMIT")

    @contextmanager
    def _writer(self) -> Iterator[Connection]:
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
                _postgres().wait_for_ever(conn)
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
                _postgres().wait_for_ever(conn)
            conn.exec_driver_sql(statement)

    def close(self) -> None:
        self.engine.dispose()


@contextmanager
def then_rest(database: Database) -> Iterator[None]:
    """Sleep afterwards for as long as the work took, since SQLite's other writers poll and could starve."""
    started = time.monotonic()
    yield
    if database.file:
        time.sleep(min(time.monotonic() - started, _MAX_REST_S))


def now(conn: Connection) -> float:
    """Read the database's clock, which every registry process shares."""
    return float(conn.execute(CLOCKS[conn.dialect.name]).scalar_one())


def now_later(conn: Connection) -> Callable[[], float]:
    rows = later(conn, CLOCKS[conn.dialect.name])
    return lambda: float(rows()[0][0])


def later(
    conn: Connection, query: "Select[*tuple[Any, ...]]", values: Mapping[str, Any] | None = None
) -> Callable[[], Sequence[Sequence[Any]]]:
    """Read now, as far as the order of statements goes, but wait for the rows only when the answer is called."""
    if conn.dialect.name == "sqlite" or not _postgres().is_holding(conn):
        found = conn.execute(query, values).all()
        return lambda: found
    received: list[list[Any]] = []
    conn.execute(query, values, execution_options={"evalfleet_receive": received.append})

    def rows() -> list[list[Any]]:
        if not received:
            _postgres().send_held(conn)
        decoded = [list(row) for row in received[0]]
        for index, column in enumerate(query.selected_columns):
            if isinstance(column.type, TypeDecorator):
                for row in decoded:
                    row[index] = column.type.process_result_value(row[index], conn.dialect)
        return decoded

    return rows


def lease_s(conn: Connection) -> float:
    """Return how long a lease lasts, as the store was told when it was opened."""
    return float(conn.get_execution_options()["evalfleet_lease_s"])


def upsert(conn: Connection, table: Table) -> "Insert":
    """Begin an INSERT with `on_conflict_do_nothing` and `on_conflict_do_update`, which both dialects spell alike."""
    return cast("Insert", import_module(f"sqlalchemy.dialects.{conn.dialect.name}").insert(table))


def update_many(conn: Connection, table: Table, *columns: str) -> "Insert":
    """Return what sets these columns of rows that exist. Only an INSERT takes many rows in one statement."""
    if (known := _UPDATES.get(key := (conn.dialect.name, table.name, *columns))) is None:
        insert = upsert(conn, table)
        values = {name: insert.excluded[name] for name in columns}
        known = _UPDATES[key] = insert.on_conflict_do_update(index_elements=table.primary_key, set_=values)
    return known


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
    try:
        from evalfleet_registry.store.db import postgres
    except ImportError:
        raise InputError("PostgreSQL needs psycopg: pip install 'psycopg[binary]'.") from None
    return postgres.engine_for(url)


def _postgres() -> Any:
    """Return the module that needs psycopg, which a store on SQLite does without."""
    return import_module("evalfleet_registry.store.db.postgres")
