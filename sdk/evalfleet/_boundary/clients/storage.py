"""The adapters for data libraries that reach cloud storage in native code. Reads pass, and writes are judged."""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from evalfleet._boundary.blocks import block, general_url
from evalfleet._boundary.connections import check_connection
from evalfleet._boundary.request import Address, Request
from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import scope

_REMOTE = re.compile(r"(?!file:|memory:)[a-z][a-z\d]+://[^/]", re.IGNORECASE)
_ARROW_SCHEMES = {"s3": "s3", "gcs": "gs", "abfs": "abfs", "hdfs": "hdfs"}
_ARROW_WRITERS = ("open_output_stream", "open_append_stream", "create_dir")
_ARROW_DELETERS = ("delete_file", "delete_dir", "delete_dir_contents")
_POLARS_FORMATS = ("parquet", "csv", "ipc", "ndjson")
_DELTA_WRITERS = ("merge", "update", "delete", "vacuum", "restore", "repair", "cleanup_metadata")
_SQL_WRITE = re.compile(r"\b(?:COPY\b.*?\bTO|EXPORT\s+DATABASE)\b(.*)", re.IGNORECASE | re.DOTALL)
_SQL_TARGET = re.compile(r"""(?:^|\bTO|\bDATABASE)\s*(?:['"]([^'"]*)|([?$]))""", re.IGNORECASE)
_SERVERS = "md|motherduck|postgres|postgresql|mysql|ducklake|iceberg"
_SQL_ATTACH = re.compile(
    rf"\bATTACH\b(?![^;]*\bREAD_ONLY\s*[,)])[^;]*?(?:'(?:{_SERVERS}):|\bTYPE\s+'?(?:{_SERVERS})\b)",
    re.IGNORECASE,
)
_CALL = compile("__call[0](*__call[1], **__call[2])", __file__, "eval")
_DUCKDB = Address("duckdb", None)


def _check_write(place: object, library: str) -> None:
    """Raise `SideEffectBlocked` if the place is the URL of something remote that `allow` does not cover."""
    policy = guard.policy()
    if policy and isinstance(place, str) and _REMOTE.match(place) and not scope.get().allowed:
        request = Request("PUT", place)
        if not policy.allow.covers_url(request):
            shown = general_url(request.location)
            block(f"A write to {shown} (by {library})", allow=shown)


def _watch(
    owner: object, names: Iterable[str], library: str, places: Callable[..., Iterable[object]]
) -> None:
    """Judge the `places` of each call, which is given the call's arguments."""

    def write(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for place in places(*args, **kwargs):
            _check_write(place, library)
        # DuckDB looks for a query's data frames among its caller's variables.
        caller = sys._getframe(2)
        return eval(_CALL, caller.f_globals, {**caller.f_locals, "__call": (original, args, kwargs)})

    for name in filter(functools.partial(hasattr, owner), names):
        patches.wrap(owner, name, write)


def _in_arrow(filesystem: Any, path: object) -> object:
    if filesystem is None or isinstance(filesystem, str):
        return f"{filesystem.partition('?')[0].rstrip('/')}/{path}" if filesystem else path
    kind = getattr(filesystem, "type_name", None)
    if kind == "subtree":
        return _in_arrow(filesystem.base_fs, f"{filesystem.base_path}{path}")
    return f"{_ARROW_SCHEMES[kind]}://{str(path).lstrip('/') or '*'}" if kind in _ARROW_SCHEMES else None


def install_pyarrow() -> None:
    def paths(filesystem: Any, *args: Any, **kwargs: Any) -> list[object]:
        return [_in_arrow(filesystem, args[0] if args else kwargs.get("path"))]

    def pairs(filesystem: Any, src: Any, dest: Any) -> list[object]:
        return [_in_arrow(filesystem, src), _in_arrow(filesystem, dest)]

    def copies(
        source: Any,
        destination: Any,
        source_filesystem: Any = None,
        destination_filesystem: Any = None,
        **_: Any,
    ) -> list[object]:
        return [_in_arrow(destination_filesystem, destination)]

    fs = sys.modules["pyarrow.fs"]
    _watch(fs.FileSystem, (*_ARROW_WRITERS, *_ARROW_DELETERS), "PyArrow", paths)
    _watch(fs.FileSystem, ["move"], "PyArrow", pairs)
    _watch(fs.FileSystem, ["copy_file"], "PyArrow", lambda *args, **kwargs: pairs(*args, **kwargs)[1:])
    _watch(fs, ["copy_files"], "PyArrow", copies)


def install_pyarrow_dataset() -> None:
    def folders(data: Any, base_dir: Any, *, filesystem: Any = None, **_: Any) -> list[object]:
        return [_in_arrow(filesystem, base_dir)]

    _watch(sys.modules["pyarrow.dataset"], ["write_dataset"], "PyArrow", folders)


def install_polars() -> None:
    def files(_frame: Any, *args: Any, **kwargs: Any) -> list[object]:
        target = args[0] if args else kwargs.get("file", kwargs.get("path"))
        partitioned = getattr(target, "_pl_partition_by", None)
        return [partitioned.base_path if partitioned else target]

    polars = sys.modules["polars"]
    _watch(polars.DataFrame, (f"write_{kind}" for kind in _POLARS_FORMATS), "Polars", files)
    _watch(polars.LazyFrame, (f"sink_{kind}" for kind in _POLARS_FORMATS), "Polars", files)


def install_deltalake() -> None:
    def tables(table_or_uri: Any, *_args: Any, **_: Any) -> list[object]:
        return [getattr(table_or_uri, "table_uri", table_or_uri)]

    deltalake = sys.modules["deltalake"]
    _watch(deltalake, ["write_deltalake"], "Delta Lake", tables)
    _watch(deltalake.DeltaTable, _DELTA_WRITERS, "Delta Lake", tables)
    for helper in (deltalake.table.TableAlterer, deltalake.table.TableOptimizer):
        names = [name for name in vars(helper) if not name.startswith("_")]
        _watch(helper, names, "Delta Lake", lambda own, *_args, **_: tables(own.table))


def install_duckdb() -> None:
    def statements(*args: Any, **kwargs: Any) -> list[object]:
        given = [*args, *kwargs.values()]
        texts = (one if isinstance(one, str) else getattr(one, "query", None) for one in given)
        sql = next((text for text in texts if isinstance(text, str)), "")
        if _SQL_ATTACH.search(sql):
            check_connection(_DUCKDB, "A server that is attached to")
        return _written_by(sql, given[-1]) if given else []

    def servers(*args: Any, **kwargs: Any) -> list[object]:
        if str(args[0] if args else kwargs.get("database")).startswith(("md:", "motherduck:", "ducklake:")):
            check_connection(_DUCKDB, "A server that is attached to")
        return []

    def files(_relation: Any, file_name: Any, *_args: Any, **_: Any) -> list[object]:
        return [file_name]

    duckdb = sys.modules["duckdb"]
    for owner in (duckdb, duckdb.DuckDBPyConnection):
        _watch(owner, ("execute", "executemany", "sql", "query", "from_query"), "DuckDB", statements)
    _watch(duckdb, ["connect"], "DuckDB", servers)
    _watch(duckdb.DuckDBPyRelation, ("write_csv", "to_csv", "write_parquet", "to_parquet"), "DuckDB", files)


def _written_by(sql: str, parameters: object) -> list[object]:
    """Return where DuckDB's statements write. If a parameter names the place, it may be any of them."""
    places: list[object] = []
    if writing := _SQL_WRITE.search(sql):
        values = parameters.values() if isinstance(parameters, Mapping) else parameters
        for place, mark in _SQL_TARGET.findall(writing[1]):
            places += values if mark and isinstance(values, Iterable) else [place]
    return places
