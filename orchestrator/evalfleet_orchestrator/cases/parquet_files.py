"""Reading Parquet files, a few rows at a time."""

from datetime import date, time
from decimal import Decimal
from uuid import UUID

from evalfleet_core.base.checks import quote
from evalfleet_orchestrator.cases.reading import DataFile, Rows, Unreadable

_BATCH_ROWS = 32
_MAX_GROUP_BYTES = 2_000_000_000


def read_parquet(data: DataFile) -> Rows:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Unreadable(None, "reading Parquet needs pyarrow: pip install pyarrow") from None
    number = None
    with data.path.open("rb") as raw:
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
                        yield number, _as_json(row)
                        number += 1
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise Unreadable(number, f"not readable as Parquet ({str(error).strip().rstrip('.')})") from None


def _as_json(value: object) -> object:
    """Return the value with text in place of the types that JSON lacks."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value) if isinstance(value, UUID) else value
