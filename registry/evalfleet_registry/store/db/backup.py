"""Copying a whole store to a file, and from a file into an empty store of either kind.

No table of evidence is named here, so a new one is carried without a change.
"""

import base64
import json
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from sqlalchemy import Boolean, Connection, LargeBinary, Table, func, insert, select
from sqlalchemy.exc import DataError, IntegrityError

from evalfleet_core.base.errors import InputError
from evalfleet_registry.store.db import backup_file, migrate
from evalfleet_registry.store.db.database import Database

_PRESENCE = {"workers", "uptime"}
"""Who is connected now. That is untrue of a copy, and does not make a store any less empty."""
_BATCH_BYTES = 1 << 20
_NO_IDLE_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = 0"

RowCounts = dict[str, int]


def back_up(url: str, path: Path, *, overwrite: bool = False) -> tuple[str, RowCounts]:
    """Write the store as it is at one moment, blocking no writer and migrating nothing. Gives its location."""
    with migrate.opened_as_it_is(url, must_exist=True) as database, database.read() as conn:
        if database.file is None:
            conn.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            conn.exec_driver_sql(_NO_IDLE_LIMIT)
        elif str(path.resolve()).removesuffix("-wal").removesuffix("-shm") == str(database.file.resolve()):
            raise InputError(f"{path} is the store itself. Name another file.")
        revision = migrate.revision_of(database, conn)
        assert revision is not None
        counts: RowCounts = {}
        with backup_file.writing(path, revision, overwrite=overwrite) as write:
            for table in _kept(migrate.tables_at(conn, revision)):
                counts[table.name] = _write_table(conn, table, write)
            write({"rows": counts})
        return database.location, counts


def restore(url: str, path: Path) -> tuple[str, RowCounts]:
    """Fill an empty store and migrate it, all in one transaction. Gives its location."""
    with (
        backup_file.reading(path) as (revision, lines),
        migrate.opened_as_it_is(url, must_exist=False) as database,
    ):
        if database.file:
            try:
                database.file.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"Cannot create {database.file.parent}: {error.strerror}.") from None
        with database.alter() as conn:
            if database.file is None:
                conn.exec_driver_sql(_NO_IDLE_LIMIT)
            _prepare(database, conn, revision)
            tables = _kept(migrate.tables_at(conn, revision))
            counts = _load(conn, {table.name: table for table in tables}, path, lines)
            if database.file is None:
                for table in tables:
                    _settle_in_postgresql(conn, table)
            migrate.upgrade(conn)
        return database.location, counts


def _kept(tables: Iterable[Table]) -> list[Table]:
    return [table for table in tables if table.name not in _PRESENCE]


def _write_table(conn: Connection, table: Table, write: Callable[[object], object]) -> int:
    write({"table": table.name, "columns": table.columns.keys()})
    encoders: dict[int, Callable[[Any], object]] = {}
    for index, column in enumerate(table.columns):
        if isinstance(column.type, Boolean):
            encoders[index] = bool
        elif isinstance(column.type, LargeBinary):
            encoders[index] = lambda value: base64.b64encode(value).decode()
    count = 0
    with closing(_rows(conn, table)) as rows:
        for row in rows:
            values = list(row)
            for index, encode in encoders.items():
                if values[index] is not None:
                    values[index] = encode(values[index])
            write(values)
            count += 1
    return count


def _rows(conn: Connection, table: Table) -> Generator[Sequence[Any], None, None]:
    """One row at a time, straight from the driver: a batch of code snapshots or long traces can be huge."""
    query = str(select(table).compile(conn))
    with closing(conn.connection.cursor()) as cursor:
        yield from cursor.execute(query) if conn.dialect.name == "sqlite" else cursor.stream(query)


def _prepare(database: Database, conn: Connection, revision: str) -> None:
    """Leave empty tables of `revision`."""
    if found := migrate.revision_of(database, conn):
        tables = migrate.tables_at(conn, found)
        # Checked before the lock as well, so that a mistaken restore never holds up a working store.
        _require_empty(database, conn, tables)
        if database.file is None:
            conn.exec_driver_sql(f"LOCK {', '.join(_quoted(conn, table) for table in _kept(tables))}")
            _require_empty(database, conn, tables)
        if found > revision:
            for table in reversed(tables):
                table.drop(conn)
            conn.exec_driver_sql(f"DROP TABLE {migrate.VERSION_TABLE}")
    migrate.upgrade(conn, revision)


def _require_empty(database: Database, conn: Connection, tables: Iterable[Table]) -> None:
    if any(conn.scalar(select(select(table).exists())) for table in _kept(tables)):
        raise InputError(
            f"The store at {database.location} is not empty, and a restore neither merges nor overwrites. "
            "Set EVALFLEET_HOME to a new folder, or EVALFLEET_DATABASE_URL to an empty database."
        )


def _load(conn: Connection, tables: dict[str, Table], path: Path, lines: Iterable[bytes]) -> RowCounts:
    counts: RowCounts = {}
    loader: _TableLoader | None = None
    expected, number = None, 1
    try:
        for line in lines:
            number += 1
            entry = json.loads(line)
            if isinstance(entry, list) and loader:
                loader.add(entry, len(line))
                continue
            if loader:
                counts[loader.table.name] = loader.flush()
            expected = entry.get("rows")
            loader = None if expected else _TableLoader(conn, tables[entry["table"]], entry["columns"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise backup_file.damaged(path, f"line {number:,} is not what a backup holds there") from None
    except (DataError, IntegrityError) as error:
        assert loader is not None
        raise InputError(
            f"The database refused a row of table {loader.table.name}, before line {number:,} of {path}: "
            f"{error.orig}\nNothing was restored."
        ) from None
    if expected != counts or counts.keys() != tables.keys():
        raise backup_file.damaged(path, "some of its rows are missing")
    return counts


class _TableLoader:
    def __init__(self, conn: Connection, table: Table, columns: list[str]) -> None:
        if sorted(columns) != sorted(table.columns.keys()):
            raise ValueError(columns)
        self.table = table
        self._conn = conn
        self._columns = columns
        self._binary = [column.name for column in table.columns if isinstance(column.type, LargeBinary)]
        self._batch: list[dict[str, Any]] = []
        self._batch_bytes = self._stored = 0

    def add(self, values: list[Any], size: int) -> None:
        row = dict(zip(self._columns, values, strict=True))
        for name in self._binary:
            if row[name] is not None:
                row[name] = base64.b64decode(row[name], validate=True)
        self._batch.append(row)
        self._batch_bytes += size
        if self._batch_bytes > _BATCH_BYTES:
            self.flush()

    def flush(self) -> int:
        """How many rows have been stored in all."""
        if self._batch:
            self._conn.execute(insert(self.table), self._batch)
        self._stored += len(self._batch)
        self._batch, self._batch_bytes = [], 0
        return self._stored


def _settle_in_postgresql(conn: Connection, table: Table) -> None:
    """Rows that bring their own keys leave the sequence at 1, and the planner takes the table for empty."""
    name = _quoted(conn, table)
    if (key := table.autoincrement_column) is not None:
        conn.execute(select(func.setval(func.pg_get_serial_sequence(name, key.name), func.max(key))))
    conn.exec_driver_sql(f"ANALYZE {name}")


def _quoted(conn: Connection, table: Table) -> str:
    return conn.dialect.identifier_preparer.format_table(table)
