"""Copying a whole store to a file, and from a file into an empty store of either kind.

No table of evidence is named here, so a new one is carried without a change. Every later release must be able to
read the file, which is gzipped JSON Lines:

    {"format": "evalfleet-backup", "version": 1, "revision": "0001", "written_by": "0.1.0"}
    {"table": "cases", "columns": ["experiment_key", ...]}
    [1, ...]                                  a line for each row, with bytes in Base64
    {"rows": {"cases": 1, ...}}               the last line
"""

import gzip
import json
import os
import tempfile
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from sqlalchemy import Boolean, Connection, LargeBinary, Table, func, insert, select
from sqlalchemy.exc import DataError, IntegrityError

from evalfleet_core.base.batches import batched
from evalfleet_core.base.errors import EvalfleetError, InputError
from evalfleet_core.base.version import __version__
from evalfleet_registry.store.db import migrate
from evalfleet_registry.store.db.database import Database

_FORMAT = "evalfleet-backup"
_VERSION = 1
_MAX_HEADER_BYTES = 4096
_PRESENCE = {"workers", "providers", "uptime", "upload_parts"}
"""Who is connected now, and what they are sending. It is untrue of a copy, and leaves a store empty."""
_BATCH_BYTES = 1 << 20
_NO_IDLE_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = 0"
_encode = json.JSONEncoder(separators=(",", ":"), default=lambda blob: b64encode(blob).decode()).encode

RowCounts = dict[str, int]


def back_up(url: str, path: Path, *, overwrite: bool = False) -> tuple[str, RowCounts]:
    """Write the store as it is at one moment, blocking no writer and migrating nothing. Return its location."""
    with migrate.opened_as_it_is(url, must_exist=True) as database, database.read() as conn:
        if database.file is None:
            conn.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            conn.exec_driver_sql(_NO_IDLE_LIMIT)
        elif str(path.resolve()).removesuffix("-wal").removesuffix("-shm") == str(database.file.resolve()):
            raise InputError(f"{path} is the store itself. Name another file.")
        revision = migrate.revision_of(database, conn)
        assert revision is not None
        counts: RowCounts = {}
        with _writing(path, overwrite=overwrite) as write:
            write({"format": _FORMAT, "version": _VERSION, "revision": revision, "written_by": __version__})
            for table in _kept(migrate.tables_at(conn, revision)):
                counts[table.name] = _write_table(conn, table, write)
            write({"rows": counts})
        return database.location, counts


def restore(url: str, path: Path) -> tuple[str, RowCounts]:
    """Fill an empty store and migrate it, all in one transaction. Return its location."""
    with _reading(path) as (revision, lines), migrate.opened_as_it_is(url, must_exist=False) as database:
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
    flags = [index for index, column in enumerate(table.columns) if isinstance(column.type, Boolean)]
    count = 0
    with closing(_rows(conn, table)) as rows:
        for values in map(list, rows):
            for index in flags:  # SQLite gives them as numbers.
                values[index] = None if values[index] is None else bool(values[index])
            write(values)
            count += 1
    return count


def _rows(conn: Connection, table: Table) -> Generator[Sequence[Any], None, None]:
    """Yield one row at a time, straight from the driver: a batch of code snapshots or long traces can be huge."""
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
    expected, name, number = None, "", 1

    def rows() -> Iterator[tuple[str, dict[str, Any], int]]:
        """Yield each row with its table's name and its size, and count it."""
        nonlocal expected, number
        table, columns, binary = "", list[str](), list[str]()
        for line in lines:
            number += 1
            if isinstance(entry := json.loads(line), list):
                row = dict(zip(columns, entry, strict=True))
                row |= {key: b64decode(row[key], validate=True) for key in binary if row[key] is not None}
                counts[table] += 1
                yield table, row, len(line)
            elif not (expected := entry.get("rows")):
                table, columns = entry["table"], entry["columns"]
                if sorted(columns) != sorted(tables[table].columns.keys()):
                    raise ValueError(columns)
                binary = [key for key in columns if isinstance(tables[table].c[key].type, LargeBinary)]
                counts[table] = 0

    try:
        for name, of_table in groupby(rows(), lambda item: item[0]):
            for batch in batched(of_table, lambda item: item[2], _BATCH_BYTES):
                conn.execute(insert(tables[name]), [row for _, row, _ in batch])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _damaged(path, f"line {number:,} is not what a backup holds there") from None
    except (DataError, IntegrityError) as error:
        raise InputError(
            f"The database refused a row of table {name}, before line {number:,} of {path}: "
            f"{error.orig}\nNothing was restored."
        ) from None
    if expected != counts or counts.keys() != tables.keys():
        raise _damaged(path, "some of its rows are missing")
    return counts


def _settle_in_postgresql(conn: Connection, table: Table) -> None:
    """Advance the table's sequence past the restored keys, and tell the planner that it is not empty."""
    name = _quoted(conn, table)
    if (key := table.autoincrement_column) is not None:
        conn.execute(select(func.setval(func.pg_get_serial_sequence(name, key.name), func.max(key))))
    conn.exec_driver_sql(f"ANALYZE {name}")


def _quoted(conn: Connection, table: Table) -> str:
    return conn.dialect.identifier_preparer.format_table(table)


@contextmanager
def _writing(path: Path, *, overwrite: bool) -> Iterator[Callable[[object], object]]:
    """Yield a function that writes a line. The file appears at `path` only when it is whole and on the disk."""
    _require_free(path, overwrite)
    try:
        descriptor, partial = tempfile.mkstemp(prefix=".evalfleet-", suffix=".partial", dir=path.parent)
    except OSError as error:
        raise InputError(f"Cannot write in {path.parent}: {error.strerror}.") from None
    try:
        with os.fdopen(descriptor, "wb") as file:
            with gzip.open(file, "wt", compresslevel=3, encoding="ascii") as text:
                yield lambda line: text.write(_encode(line) + "\n")
            file.flush()
            os.fsync(descriptor)
        _require_free(path, overwrite)
        Path(partial).replace(path)
    except OSError as error:
        raise EvalfleetError(f"Cannot write {path}: {error.strerror}. No backup was made.") from None
    finally:
        Path(partial).unlink(missing_ok=True)


@contextmanager
def _reading(path: Path) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yield the schema's revision and the lines after the first, once the whole file has passed its checksum."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file.")
    try:
        file = gzip.GzipFile(path, "rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        try:
            revision = _revision(path, file)
            while file.read(_BATCH_BYTES):
                pass
        except EOFError:
            raise _damaged(path, "it is cut short") from None
        except (OSError, zlib.error) as error:
            raise _damaged(path, str(error)) from None
        file.seek(0)
        file.readline()
        yield revision, file


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is damaged: {cause}. Copy it again, or use another backup. Nothing was restored."
    )


def _revision(path: Path, file: gzip.GzipFile) -> str:
    try:
        header = json.loads(file.readline(_MAX_HEADER_BYTES))
    except (gzip.BadGzipFile, ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != _FORMAT:
        raise InputError(
            f"{path} is not an evalfleet backup. Give the file as `evalfleet backup` wrote it, still gzipped."
        )
    if header.get("version") != _VERSION or header.get("revision") not in migrate.revisions():
        raise InputError(
            f"{path} was written by a newer evalfleet ({header.get('written_by')}; this is {__version__}). "
            "Upgrade evalfleet. Nothing was restored."
        )
    return str(header["revision"])


def _require_free(path: Path, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if path.is_symlink() or not path.is_file():
        raise InputError(f"{path} exists, and is not a regular file. Name the file to write.")
    if not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")
