"""An eval's `fields`: the data's own names for the parts of a case."""

from collections.abc import Mapping

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError

CASE_KEYS = ("id", "input", "expected", "metadata", "tags")

Fields = Mapping[str, str | None]


def check_fields(fields: object) -> Fields:
    if fields is None:
        return {}
    if not isinstance(fields, Mapping):
        raise InputError(f"fields must be a dict, not {quote(fields)}.")
    for key, column in fields.items():
        if key not in CASE_KEYS or not (isinstance(column, str) or (column is None and key != "input")):
            raise InputError(
                f"fields cannot map {key!r} to {quote(column)}. It maps any of {', '.join(CASE_KEYS)} "
                'to a column\'s name, as in fields={"input": "question"}.'
            )
    return dict(fields)
