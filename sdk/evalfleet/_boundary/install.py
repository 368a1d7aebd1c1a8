"""Putting the boundary in place: each adapter as its library is imported, before the user's code binds a name."""

import functools
import warnings
from importlib import import_module

from evalfleet._boundary import connections
from evalfleet._runtime.patches import patches

_ADAPTERS = [
    ("http.client", "_boundary.clients.http_client", "install"),
    ("httplib2", "_boundary.clients.http_client", "install_httplib2"),
    ("urllib3", "_boundary.clients.urllib3", "install"),
    ("pip._vendor.urllib3", "_boundary.clients.urllib3", "install_pips"),
    ("httpx", "_boundary.clients.httpx", "install_httpx"),
    ("httpx2", "_boundary.clients.httpx", "install_httpx2"),
    ("aiohttp", "_boundary.clients.aiohttp", "install"),
    ("uvloop", "_boundary.clients.uvloop", "install"),
    ("psycopg", "_boundary.clients.databases", "install_psycopg"),
    ("psycopg2", "_boundary.clients.databases", "install_psycopg2"),
    ("MySQLdb.connections", "_boundary.clients.databases", "install_mysqlclient"),
    ("mysql.connector.connection_cext", "_boundary.clients.databases", "install_mysql_connector"),
    ("grpc", "_boundary.clients.grpc", "install"),
    ("pycurl", "_boundary.clients.libcurl", "install_pycurl"),
    ("curl_cffi", "_boundary.clients.libcurl", "install_curl_cffi"),
    ("confluent_kafka", "_boundary.clients.kafka", "install"),
    ("pyodbc", "_boundary.clients.odbc", "install_pyodbc"),
    ("pymssql", "_boundary.clients.odbc", "install_pymssql"),
    ("mssql_python", "_boundary.clients.odbc", "install_mssql_python"),
    ("zmq", "_boundary.clients.zmq", "install"),
    ("primp", "_boundary.clients.primp", "install"),
    ("temporalio.service", "_boundary.clients.temporal", "install"),
    ("oracledb", "_boundary.clients.databases", "install_oracledb"),
    ("pyarrow.fs", "_boundary.clients.storage", "install_pyarrow"),
    ("pyarrow.dataset", "_boundary.clients.storage", "install_pyarrow_dataset"),
    ("polars", "_boundary.clients.storage", "install_polars"),
    ("deltalake", "_boundary.clients.storage", "install_deltalake"),
    ("duckdb", "_boundary.clients.storage", "install_duckdb"),
    ("atexit", "_boundary.exits", "install"),
    ("os", "_boundary.children.launching", "install_os"),
    ("subprocess", "_boundary.children.launching", "install_subprocess"),
    ("pty", "_boundary.children.launching", "install_pty"),
    ("ptyprocess", "_boundary.children.launching", "install_ptyprocess"),
    ("multiprocessing.process", "_boundary.children.marking", "install_process"),
    ("multiprocessing.spawn", "_boundary.children.pools", "install_spawn"),
    ("multiprocessing.pool", "_boundary.children.pools", "install_pool"),
    ("concurrent.futures.process", "_boundary.children.pools", "install_executor"),
    ("agents", "_tools.frameworks.openai_agents", "install"),
    ("langchain_core.tools.base", "_tools.frameworks.langchain", "install"),
    ("pydantic_ai", "_tools.frameworks.pydantic_ai", "install"),
    ("mcp.client.session", "_tools.frameworks.mcp", "install"),
]
"""A library's module, our module for it, and the function there that patches it."""


@patches.once
def install_boundary() -> None:
    connections.install()
    for library, adapter, function in _ADAPTERS:
        patches.after_import(library, functools.partial(_install, library, adapter, function))


def _install(library: str, adapter: str, function: str) -> None:
    try:
        getattr(import_module(f"evalfleet.{adapter}"), function)()
    except (AttributeError, ImportError) as error:
        # The import must not fail for it. What the library sends through Python's sockets is still blocked.
        warnings.warn(f"The guard's adapter does not fit this version of {library}: {error}", stacklevel=1)
