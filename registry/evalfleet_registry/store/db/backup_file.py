"""The backup file, which every later release must be able to read.

It is gzipped JSON Lines:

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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evalfleet_core.base.errors import EvalfleetError, InputError
from evalfleet_core.base.version import __version__
from evalfleet_registry.store.db.migrate import revisions

_FORMAT = "evalfleet-backup"
_VERSION = 1
_MAX_HEADER_BYTES = 4096
_CHUNK_BYTES = 1 << 20


@contextmanager
def writing(path: Path, revision: str, *, overwrite: bool) -> Iterator[Callable[[object], object]]:
    """Gives a function that writes a line. The file appears at `path` only when it is whole and on the disk."""
    _require_free(path, overwrite)
    try:
        descriptor, partial = tempfile.mkstemp(prefix=".evalfleet-", suffix=".partial", dir=path.parent)
    except OSError as error:
        raise InputError(f"Cannot write in {path.parent}: {error.strerror}.") from None
    try:
        with os.fdopen(descriptor, "wb") as file:
            with gzip.open(file, "wt", compresslevel=3, encoding="ascii") as text:
                encode = json.JSONEncoder(separators=(",", ":")).encode

                def write(line: object) -> None:
                    text.write(encode(line) + "\n")

                write(
                    {"format": _FORMAT, "version": _VERSION, "revision": revision, "written_by": __version__}
                )
                yield write
            file.flush()
            os.fsync(descriptor)
        _require_free(path, overwrite)
        Path(partial).replace(path)
    except OSError as error:
        raise EvalfleetError(f"Cannot write {path}: {error.strerror}. No backup was made.") from None
    finally:
        Path(partial).unlink(missing_ok=True)


@contextmanager
def reading(path: Path) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Gives the schema's revision and the lines after the first, once the whole file has passed its checksum."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file.")
    try:
        file = gzip.GzipFile(path, "rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        try:
            revision = _revision(path, file)
            while file.read(_CHUNK_BYTES):
                pass
        except EOFError:
            raise damaged(path, "it is cut short") from None
        except (OSError, zlib.error) as error:
            raise damaged(path, str(error)) from None
        file.seek(0)
        file.readline()
        yield revision, file


def damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is damaged: {cause}. Copy it again, or use another backup. Nothing was restored."
    )


def _revision(path: Path, file: gzip.GzipFile) -> str:
    header: Any
    try:
        header = json.loads(file.readline(_MAX_HEADER_BYTES))
    except (gzip.BadGzipFile, ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != _FORMAT:
        raise InputError(
            f"{path} is not an evalfleet backup. Give the file as `evalfleet backup` wrote it, still gzipped."
        )
    if header.get("version") != _VERSION or header.get("revision") not in revisions():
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
