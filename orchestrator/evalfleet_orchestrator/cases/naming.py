"""What the user's `fields` say about the columns, and the `fields` that a refusal advises."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from evalfleet._declare.fields import Field, Fields, columns_in

_SPACING = re.compile(r"\s+|(?<=[^\W_])[_-](?=[^\W_])|[\ufeff\u200b]")
_INDEX = re.compile(r"-?[0-9]{1,9}")
_ABSENT = object()


def folded(column: object) -> str:
    """Return a column's name without the differences that do not matter."""
    return _SPACING.sub("", column).casefold() if isinstance(column, str) else ""


def matching(name: str, columns: Iterable[Any]) -> list[str]:
    """Return the columns that go by this name. Its exact spelling beats any other."""
    columns, wanted = list(columns), folded(name)
    return [name] if name in columns else [column for column in columns if folded(column) == wanted]


class Naming:
    """The columns that `fields` names. With `as_flags`, the user gave them as `--field`, and is advised so."""

    def __init__(self, fields: Fields, *, as_flags: bool = False) -> None:
        self.fields = fields
        self.as_flags = as_flags
        self.names = {
            key: {label: str(column) for label, column in columns_in(field).items() if column != ""}
            for key, field in fields.items()
        }
        """For each part of a case that `fields` has, its columns' names. A position is named by its digits."""
        self.several = {key for key, field in fields.items() if not isinstance(field, str | int | None)}
        self.all_names = list(dict.fromkeys(name for own in self.names.values() for name in own.values()))
        self.by_position = any(
            type(c) is int for field in fields.values() for c in columns_in(field).values()
        )
        self.paths = [name for name in self.all_names if "." in name]

    def input_name(self, otherwise: str = "input") -> str:
        """Return the name of the input's first column."""
        return next(iter(self.names.get("input", {}).values()), otherwise)

    def advice(self, **changes: Field) -> str:
        """Write the user's fields with these changes, so that they can be pasted."""
        fields = {**self.fields, **changes}
        if not self.as_flags:
            return f"fields={{{', '.join(f'{_python(key)}: {_python(own)}' for key, own in fields.items())}}}"
        pairs = [
            f"{key}.{label}={column}" if isinstance(field, Mapping) else f"{key}={column}"
            for key, field in fields.items()
            for label, column in (columns_in(field) or {"": ""}).items()
        ]
        return " ".join(f"--field {shlex.quote(pair)}" for pair in pairs)

    def only(self, **fields: Field) -> str:
        """Write these fields in place of the user's."""
        return Naming({}, as_flags=self.as_flags).advice(**fields)

    def roots(self, columns: Iterable[str]) -> dict[str, str]:
        """Return the column in which each dotted path starts. A column with the path for its name comes first."""
        columns = list(columns)
        starts = ((path, _start(path, columns)) for path in self.paths if not matching(path, columns))
        return {path: start[0] for path, start in starts if start}

    def lifted(self, row: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """Return the row with the value at each dotted path as a column, and no longer in the object that held it."""
        rest = dict(row)
        for path in self.paths:
            if not matching(path, row) and (value := _follow(row, path)) is not _ABSENT:
                rest = {**_without(rest, path), path: value}
        return rest


def _python(value: object) -> str:
    if value is None or not str(value).isprintable():
        return repr(value)
    return json.dumps(value, ensure_ascii=False, default=dict)


def _start(path: str, keys: Iterable[Any]) -> tuple[str, str] | None:
    """Split a path into the key that it starts with, which may hold dots of its own, and the rest."""
    keys, parts = list(keys), path.split(".")
    for end in range(len(parts), 0, -1):
        if len(found := matching(".".join(parts[:end]), keys)) == 1:
            return found[0], ".".join(parts[end:])
    return None


def _follow(value: Any, path: str) -> Any:
    while path:
        index, _, rest = path.partition(".")
        if isinstance(value, Mapping) and (start := _start(path, value)):
            value, path = value[start[0]], start[1]
        elif isinstance(value, list | tuple) and _INDEX.fullmatch(index):
            if not -len(value) <= int(index) < len(value):
                return _ABSENT
            value, path = value[int(index)], rest
        else:
            return _ABSENT
    return value


def _without(value: Mapping[Any, Any], path: str) -> dict[Any, Any]:
    """Copy the object without the path's value, or any object that this leaves empty. A list stays whole."""
    rest = dict(value)
    if start := _start(path, value):
        key, below = start
        if below and isinstance(rest[key], Mapping):
            rest[key] = _without(rest[key], below)
        if not below or rest[key] == {}:
            del rest[key]
    return rest
