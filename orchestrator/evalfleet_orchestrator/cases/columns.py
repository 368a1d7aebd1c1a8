"""Deciding which column fills which part of a case."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError

Fields = Mapping[str, str | None]

_ALIASES: dict[str, tuple[str, ...]] = {
    "id": ("caseid", "name"),
    "input": ("inputs", "question", "prompt"),
    "expected": ("expectedoutput", "answer", "target", "ideal"),
    "metadata": (),
    "tags": (),
}
_KEY_OF = {name: key for key, aliases in _ALIASES.items() for name in (key, *aliases)}
_SPACING = re.compile(r"\s+|(?<=[^\W_])[_-](?=[^\W_])|[\ufeff\u200b]")


def _folded(column: object) -> str:
    return _SPACING.sub("", column).casefold() if isinstance(column, str) else ""


def candidates(key: str, columns: Iterable[Any], fields: Fields) -> list[str]:
    """Return the columns with the best claim to fill `key`. Our own name, or that in `fields`, beats an alias."""
    name, aliases, free = fields.get(key), _ALIASES[key], list(columns)
    if key in fields:
        aliases = ()
    else:
        taken = [column for given in fields for column in candidates(given, free, fields)]
        name, free = key, [column for column in free if column not in taken]
    if not name:
        return []
    if name in free:
        return [name]
    return [c for c in free if _folded(c) == _folded(name)] or [c for c in free if _folded(c) in aliases]


def known_keys(columns: list[str], fields: Fields) -> set[str]:
    return {key for key in _ALIASES if candidates(key, columns, fields)}


def no_input(columns: Iterable[object], fields: Fields) -> str:
    return (
        f"there is no column {fields.get('input') or 'input'!r}, only {quote(list(columns))}. "
        'Name the column that holds the input, as in fields={"input": "text"}'
    )


class Layout(NamedTuple):
    """The use that a case makes of each of a row's columns."""

    filling: dict[str, str]
    """The column that fills each key of the case."""
    others: tuple[Any, ...]
    """The columns that become metadata."""


class Columns:
    """The layouts of one file's or function's rows, whose columns may differ from row to row."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._fills: dict[str, bool] = {}
        self.unseen = {key: column for key, column in fields.items() if column}
        self.layout = functools.lru_cache(256)(self._layout)

    def _layout(self, columns: tuple[Any, ...]) -> Layout:
        filling = {}
        for key in _ALIASES:
            found = candidates(key, columns, self._fields)
            if len(found) > 1:
                raise InputError(
                    f"both {quote(found[0])} and {quote(found[1])} could be the case's {key}. "
                    f"Choose one, as in fields={ {key: found[0]} }.",
                    argument="fields",
                )
            if found:
                filling[key] = found[0]
                self.unseen.pop(key, None)
        if "input" not in filling:
            raise InputError(f"{no_input(columns, self._fields)}.", argument="fields")
        for column in columns:
            # Otherwise `answer` would stand in for `expected` in just the rows that leave it out.
            fills = column in filling.values()
            if (key := _KEY_OF.get(_folded(column), "")) and self._fills.setdefault(column, fills) != fills:
                raise InputError(
                    f"{quote(column)} would be the {key} of some cases and metadata in others. "
                    f"Choose one column for all, as in fields={ {key: key} }.",
                    argument="fields",
                )
        return Layout(filling, tuple(column for column in columns if column not in filling.values()))
