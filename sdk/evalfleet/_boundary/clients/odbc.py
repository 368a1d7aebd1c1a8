"""The adapters for pyodbc, and for SQL Server's own drivers: pymssql and mssql-python.

Their connections do not tell where they lead, so that is noted as they are made. `allow` knows a connection by its
server, or else by its data source's name. One that has neither, or was made before the guard came on, is `odbc`.
"""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from evalfleet._boundary.connections import check_connection
from evalfleet._boundary.request import Address
from evalfleet._runtime.patches import patches

_KIND = "A database at"
_UNKNOWN = Address("odbc", None)
_SQL_SERVER_PORT = 1433
_SETTING = re.compile(r"([^=;]+)=\s*(?:\{((?:[^}]|\}\})*)\}|([^;]*))")
_SERVER_KEYS = ("server", "servername", "host", "hostname", "address", "addr", "dsn")
_SERVER = re.compile(r"(?:tcp:)?(.*?)(?:\\[^,:]*)?(?:[,:]\s*(\d+))?", re.IGNORECASE | re.DOTALL)

_addresses: dict[int, Address] = {}
"""By each connection's id, since a native one takes neither an attribute nor a weak reference."""


def install_pyodbc() -> None:
    def connect(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        check_connection(address := address_in(str(args[0]) if args else "", kwargs), _KIND)
        _addresses[id(connection := original(*args, **kwargs))] = address
        return connection

    pyodbc = sys.modules["pyodbc"]
    patches.wrap(pyodbc, "connect", connect)
    _watch(pyodbc.Connection, lambda connection: connection)
    _watch(pyodbc.Cursor, lambda cursor: cursor.connection)


def install_pymssql() -> None:
    def connect(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        server = args[0] if args else kwargs.get("server") or "localhost"
        address = address_in("", {"server": server, "port": kwargs.get("port") or _SQL_SERVER_PORT})
        check_connection(address, _KIND)
        _addresses[id(connection := original(*args, **kwargs))] = address
        return connection

    pymssql = sys.modules["pymssql"]
    patches.wrap(pymssql._mssql, "connect", connect)
    _watch(pymssql.Cursor, lambda cursor: cursor.connection._conn)


def install_mssql_python() -> None:
    def connect(original: Callable[..., Any], connection: Any, /, *args: Any, **kwargs: Any) -> Any:
        address = address_in(args[0] if args else kwargs.get("connection_str", ""), kwargs)
        check_connection(address, _KIND)
        _addresses[id(connection)] = address
        return original(connection, *args, **kwargs)

    driver = sys.modules["mssql_python"]
    patches.wrap(driver.Connection, "__init__", connect)
    _watch(driver.Cursor, lambda cursor: cursor.connection)


def address_in(text: str, keywords: Mapping[str, Any]) -> Address:
    """Read the server from a connection string and the keywords beside it."""
    pairs = [(key, braced or plain) for key, braced, plain in _SETTING.findall(text)]
    # Of a repeated key, ODBC takes the first.
    settings = {key.strip().lower(): str(value).strip() for key, value in [*pairs, *keywords.items()][::-1]}
    if not (server := next(filter(None, map(settings.get, _SERVER_KEYS)), None)):
        return _UNKNOWN
    found = _SERVER.fullmatch(server)
    assert found, "the pattern matches any text"
    host, port = found[1], found[2] or settings.get("port", "")
    return Address("localhost" if host in (".", "(local)") else host, int(port) if port.isdecimal() else None)


def _watch(kind: type, connection_of: Callable[[Any], object]) -> None:
    def run(original: Callable[..., Any], holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        check_connection(_addresses.get(id(connection_of(holder)), _UNKNOWN), _KIND)
        return original(holder, *args, **kwargs)

    for name in vars(kind).keys() & {"execute", "executemany", "callproc", "bulkcopy"}:
        patches.wrap(kind, name, run)
    patches.on_removal(_addresses.clear)
