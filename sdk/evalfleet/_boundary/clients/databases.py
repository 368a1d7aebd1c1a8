"""The adapters for database drivers that connect in native code: psycopg 2 and 3, two for MySQL, and Oracle's."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from evalfleet._boundary.connections import check_connection
from evalfleet._boundary.request import Address
from evalfleet._runtime.patches import patches

_POSTGRES, _MYSQL = "PostgreSQL at", "MySQL at"
_POSTGRES_PORT, _MYSQL_PORT = 5432, 3306
_STATEMENTS = ("execute", "executemany", "callproc", "copy_from", "copy_to", "copy_expert")


def _check_postgres(options: Mapping[str, Any]) -> None:
    """Judge each server that libpq could try. It takes a folder, or no host at all, for a local socket."""
    hosts = options.get("host") or options.get("hostaddr") or os.environ.get("PGHOST") or ""
    ports = str(options.get("port") or os.environ.get("PGPORT") or "").split(",")
    for index, host in enumerate(hosts.split(",")):
        port = ports[min(index, len(ports) - 1)]
        name = host if host and not host.startswith(("/", "@")) else "localhost"
        check_connection(Address(name, int(port) if port.isdigit() else _POSTGRES_PORT), _POSTGRES)


def install_psycopg() -> None:
    psycopg = sys.modules["psycopg"]

    def attempts(list_attempts: Callable[..., Any], options: Mapping[str, Any]) -> Any:
        _check_postgres(options)
        return list_attempts(options)

    def wait(original: Callable[..., Any], connection: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not connection.closed:
            native = connection.pgconn
            _check_postgres({"host": native.host.decode(), "port": native.port.decode()})
        return original(connection, *args, **kwargs)

    # `psycopg.connect` is a bound method that callers may hold already, so this is the first thing that it calls.
    patches.wrap(psycopg.connection, "conninfo_attempts", attempts)
    patches.wrap(psycopg.connection_async, "conninfo_attempts_async", attempts)
    for kind in (psycopg.Connection, psycopg.AsyncConnection):
        patches.wrap(kind, "wait", wait)


def install_psycopg2() -> None:
    psycopg2 = sys.modules["psycopg2"]

    def connect(original: Callable[..., Any], dsn: str, /, *args: Any, **kwargs: Any) -> Any:
        _check_postgres(psycopg2.extensions.parse_dsn(dsn))
        return original(dsn, *args, **kwargs)

    def run(original: Callable[..., Any], cursor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not cursor.connection.closed:
            _check_postgres({"host": cursor.connection.info.host, "port": cursor.connection.info.port})
        return original(cursor, *args, **kwargs)

    patches.wrap(psycopg2, "_connect", connect)
    for name in _STATEMENTS:
        patches.wrap(psycopg2.extensions.cursor, name, run)


def install_mysqlclient() -> None:
    def connect(original: Callable[..., Any], connection: Any, /, *args: Any, **kwargs: Any) -> Any:
        host = args[0] if args else kwargs.get("host")
        check_connection(Address(host or "localhost", int(kwargs.get("port") or _MYSQL_PORT)), _MYSQL)
        return original(connection, *args, **kwargs)

    def query(original: Callable[..., Any], connection: Any, /, *args: Any) -> Any:
        check_connection(
            Address(connection.get_host_info().split()[0], connection.port or _MYSQL_PORT), _MYSQL
        )
        return original(connection, *args)

    kind = sys.modules["MySQLdb.connections"].Connection
    patches.wrap(kind, "__init__", connect)
    patches.wrap(kind, "query", query)


def install_mysql_connector() -> None:
    def use(original: Callable[..., Any], connection: Any, /, *args: Any, **kwargs: Any) -> Any:
        check_connection(Address(connection.server_host, connection.server_port), _MYSQL)
        return original(connection, *args, **kwargs)

    for name in ("_open_connection", "cmd_query", "cmd_stmt_execute"):
        patches.wrap(sys.modules["mysql.connector.connection_cext"].CMySQLConnection, name, use)


def install_oracledb() -> None:
    """Judge the statements of thick mode, whose server only Oracle's own library can work out."""

    def run(original: Callable[..., Any], cursor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not cursor.connection.thin:
            check_connection(Address("oracle", None), "A statement to")
        return original(cursor, *args, **kwargs)

    for name in ("execute", "executemany", "callproc", "callfunc"):
        patches.wrap(sys.modules["oracledb"].Cursor, name, run)
