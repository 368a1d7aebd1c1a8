"""An eval's `fields`: the data's own names for the parts of a case."""

from collections.abc import Mapping, Sequence

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError

CASE_KEYS = ("id", "input", "expected", "metadata", "tags")

Column = str | int
"""A column's name, a dotted path into one, or its position, from 0, in a file with no header."""
Field = Column | Sequence[Column] | Mapping[str, Column] | None
"""Several columns make a dict. Its keys are the list's own items, or the mapping's keys."""
Fields = Mapping[str, Field]


def check_fields(fields: object) -> Fields:
    if fields is None:
        return {}
    if not isinstance(fields, Mapping):
        raise InputError(f"fields must be a dict, not {quote(fields)}.")
    for key, field in fields.items():
        if key not in CASE_KEYS or not _fits(key, field):
            raise InputError(
                f"fields cannot map {quote(key)} to {quote(field)}. It maps any of {', '.join(CASE_KEYS)} "
                'to a column\'s name or its position from 0, as in fields={"input": "question"}. '
                "input and expected may also have a list of columns."
            )
    columns = [column for field in fields.values() for column in columns_in(field).values()]
    if len({type(column) is int for column in columns}) > 1:
        raise InputError(
            f"fields has both names and positions: {quote(columns)}. "
            "Use names for a file with a header, and positions for one without."
        )
    return dict(fields)


def columns_in(field: Field) -> dict[str, Column]:
    """Return a field's columns, each under the key that it has where there are several."""
    if field is None:
        return {}
    if isinstance(field, Mapping):
        return dict(field)
    return {str(column): column for column in ([field] if isinstance(field, str | int) else field)}


def _fits(key: str, field: object) -> bool:
    if isinstance(field, Mapping | list | tuple):
        columns = field.values() if isinstance(field, Mapping) else field
        named = not isinstance(field, Mapping) or all(isinstance(name, str) for name in field)
        return key in ("input", "expected") and named and bool(field) and all(map(_is_column, columns))
    return _is_column(field) or (field in (None, "") and key != "input")


def _is_column(column: object) -> bool:
    return column >= 0 if type(column) is int else isinstance(column, str) and column != ""
