"""Reading Parquet files, a few rows at a time."""

import base64
import re
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from evalfleet_core.base.checks import quote
from evalfleet_orchestrator.cases.columns import candidates
from evalfleet_orchestrator.cases.naming import Naming
from evalfleet_orchestrator.cases.reading import DataFile, Rows, Unreadable

_BATCH_ROWS = 32
_MAX_GROUP_BYTES = 2_000_000_000
_IMAGE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)", re.DOTALL
)


def read_parquet(data: DataFile) -> Rows:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Unreadable(None, "reading Parquet needs pyarrow: pip install pyarrow") from None
    number = None
    with data.seekable() as raw:
        try:
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            names = file.schema_arrow.names
            if twice := [name for name in names if names.count(name) > 1]:
                raise Unreadable(None, f"two columns are named {quote(twice[0])}. Rename one")
            number = 1
            for group in range(file.num_row_groups):
                if file.metadata.row_group(group).total_byte_size > _MAX_GROUP_BYTES:
                    raise Unreadable(number, "the row group unpacks to over 2 GB. Write smaller row groups")
                for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                    for index in range(len(batch)):
                        [row] = batch.slice(index, 1).to_pylist(maps_as_pydicts="strict")
                        yield number, _row(row, data.naming, number)
                        number += 1
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            cause = f"not readable as Parquet ({str(error).strip().rstrip('.')})"
            raise Unreadable(
                number, f"{cause}. Write or download it again, or give it its format's suffix"
            ) from None


def _row(row: dict[str, Any], naming: Naming, number: int) -> dict[str, Any]:
    """Return the row as JSON data. Bytes are left out, unless they are part of the input or of `expected`."""
    plain: dict[str, Any] = _as_json(row)
    if not _has_bytes(plain):
        return plain
    lifted = naming.lifted(plain)
    needed = {column for key in ("input", "expected") for column in candidates(key, lifted, naming)}
    return {
        column: _inlined(value, column, number) if column in needed else _without_bytes(value)
        for column, value in lifted.items()
        if column in needed or not isinstance(value, bytes)
    }


def _has_bytes(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)


def _without_bytes(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_bytes(item) for key, item in value.items() if not isinstance(item, bytes)}
    if isinstance(value, list):
        return [_without_bytes(item) for item in value if not isinstance(item, bytes)]
    return value


def _inlined(value: object, column: str, number: int) -> object:
    """Return the value with each image in it as a data URL."""
    if isinstance(value, dict):
        if value.keys() == {"bytes", "path"} and value["bytes"]:  # As Hugging Face's datasets save an image.
            return _inlined(value["bytes"], column, number)
        return {key: _inlined(item, column, number) for key, item in value.items()}
    if isinstance(value, list):
        return [_inlined(item, column, number) for item in value]
    if not isinstance(value, bytes):
        return value
    if image := _IMAGE.match(value):
        return f"data:image/{image.lastgroup};base64,{base64.b64encode(value).decode()}"
    raise Unreadable(
        number,
        f"the column {quote(column)} holds bytes that are no PNG, JPEG, GIF or WebP image. "
        "Save it as text, or name another column in its place",
    )


def _as_json(value: object) -> Any:
    """Return the value with text in place of the dates, decimals and UUIDs that JSON lacks."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value) if isinstance(value, UUID) else value
