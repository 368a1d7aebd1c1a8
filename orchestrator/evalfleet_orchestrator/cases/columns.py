"""Deciding which column fills which part of a case."""

import difflib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_orchestrator.cases.naming import Naming, folded, matching

# For each part of a case, its usual names by rank. A name counts only where none of a higher rank is there.
_NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
    "id": (("id",), ("caseid", "name")),
    "input": (("input",), ("inputs", "question", "prompt"), ("problem",)),
    "expected": (("expected",), ("expectedoutput", "answer", "target", "ideal")),
    "metadata": (("metadata",),),
    "tags": (("tags",),),
}
_KEY_OF = {name: key for key, ranks in _NAMES.items() for rank in ranks for name in rank}
STAND_INS = ("groundtruth", "reference")
"""The names, best first, that give `expected` where no row has one of its others. Such a column is also metadata."""
_LIKELY_INPUTS = ("query", "text", "instruction", "userinput", "message", "messages", "sentence", "task")
_PATH_DEPTH = 4
_LISTED = 30


def candidates(key: str, columns: Iterable[Any], naming: Naming) -> list[str]:
    """Return the columns with the best claim to fill `key`. Those that `fields` names fill nothing else."""
    columns = list(columns)
    if key in naming.names:
        return [column for name in naming.names[key].values() for column in matching(name, columns)]
    taken = {column for name in naming.all_names for column in matching(name, columns)}
    free = [column for column in columns if column not in taken]
    ranks = ([column for column in free if folded(column) in rank] for rank in _NAMES[key])
    return [key] if key in free else next(filter(None, ranks), [])


def stand_ins(columns: Iterable[Any], naming: Naming) -> list[str]:
    """Return the columns that could give `expected` for want of a better, best first."""
    if "expected" in naming.names:
        return []
    taken = set(map(folded, naming.all_names))
    found = [column for column in columns if folded(column) in STAND_INS and folded(column) not in taken]
    return sorted(found, key=lambda column: STAND_INS.index(folded(column)))


def known_keys(columns: list[str], naming: Naming) -> set[str]:
    """Return the parts of a case that a table with these columns fills."""
    columns = [*columns, *naming.roots(columns)]
    keys = {key for key in _NAMES if candidates(key, columns, naming)}
    return keys | {"expected"} if stand_ins(columns, naming) else keys


def has_input(row: object, naming: Naming) -> bool:
    return isinstance(row, Mapping) and bool(candidates("input", naming.lifted(row), naming))


def no_column(name: str, columns: Iterable[object]) -> str:
    listed = list(map(quote, islice(columns, _LISTED + 1)))
    return f"there is no column {name!r}, only [{', '.join(listed[:_LISTED] + ['...'] * (len(listed) > _LISTED))}]"


def no_input(row: Mapping[Any, Any], naming: Naming) -> str:
    """Say that the row has no input, and how to name the likeliest of its values."""
    name = naming.input_name()
    if len(row) > 1 and all(has_input(value, Naming({})) for value in row.values()):
        remedy = "Its values look like cases: put them in a list, each with its key as its id"
    elif likeliest := likely_input(row, naming):
        remedy = f"Name the column that holds the input, as in {naming.advice(input=likeliest)}"
    else:
        remedy = 'Give each case an "input"'
    return f"{no_column(name, row)}. {remedy}"


def likely_input(row: Mapping[Any, Any], naming: Naming) -> str | list[str] | None:
    """Return the column or path that most looks like the input: by its name, or else by its length."""
    values = dict(_paths(row, _PATH_DEPTH))
    asked = naming.input_name("")
    if "," in asked and all(part in values for part in asked.split(",")):
        return asked.split(",")
    if near := nearest_path(asked, row):
        return near
    taken = {name for key, own in naming.names.items() if key != "input" for name in own.values()}

    def likeness(path: str) -> tuple[bool, bool, bool, bool, int]:
        name, value = folded(path.rpartition(".")[2]), values[path]
        other = path in taken or name in _KEY_OF or name in STAND_INS
        length = len(value) if isinstance(value, str) else 0
        return (
            bool(value) or value == 0,
            _KEY_OF.get(name) == "input",
            name in _LIKELY_INPUTS,
            not other,
            length,
        )

    return max(values, key=likeness, default=None)


def nearest_path(name: str, row: Mapping[Any, Any]) -> str | None:
    """Return the column or path that a name which the row lacks may have been meant for."""
    if (dotted := re.sub(r"\[([^]]+)]", r".\1", name)) != name and dotted in Naming({"input": dotted}).lifted(
        row
    ):
        return dotted
    return next(
        iter(difflib.get_close_matches(name, [path for path, _ in _paths(row, _PATH_DEPTH)], 1, 0.8)), None
    )


def _paths(row: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(name, str) and name:
            yield name, value
            if depth and isinstance(value, Mapping):
                yield from ((f"{name}.{path}", inner) for path, inner in _paths(value, depth - 1))


class Layout(NamedTuple):
    """The use that a case makes of each of a row's columns."""

    filling: dict[str, str]
    """The column that fills each key of the case."""
    joined: dict[str, dict[str, str | None]]
    """For each key that several columns fill, those columns by label. None is one that this row lacks."""
    stand_in: str | None
    """The column that gives `expected`, unless another row turns out to have a better."""
    others: tuple[Any, ...]
    """The columns that become metadata."""


class Columns:
    """The layouts of one file's or function's rows, whose columns may differ from row to row."""

    def __init__(self, naming: Naming) -> None:
        self.naming = naming
        self._fills: dict[str, bool] = {}
        self._first_filler: dict[str, str] = {}
        self._best_stand_in = len(STAND_INS)
        self.unseen = dict.fromkeys(naming.all_names)
        self.layout = functools.lru_cache(256)(self._layout)

    def stands_in(self, column: str) -> bool:
        """Tell whether a layout's `stand_in` is the best column for `expected` in all the rows so far."""
        return "expected" not in self._first_filler and STAND_INS.index(folded(column)) == self._best_stand_in

    def _layout(self, columns: tuple[Any, ...]) -> Layout | None:
        """Return the layout, or None for a row without an input."""
        naming, filling, joined = self.naming, {}, {}
        for key in _NAMES:
            if key in naming.several:
                own = {label: self._named(key, name, columns) for label, name in naming.names[key].items()}
                if any(own.values()):
                    joined[key] = own
            elif column := self._sole(key, candidates(key, columns, naming)):
                filling[key] = column
                self._first_filler.setdefault(key, column)
        if "input" not in filling and "input" not in joined:
            return None
        self.unseen = {name: None for name in self.unseen if not matching(name, columns)}
        used = {*filling.values(), *(column for own in joined.values() for column in own.values() if column)}
        for column in columns:
            self._hold_to_one_use(column, column in used, filling)
        found = [] if "expected" in filling else stand_ins(columns, naming)
        if found:
            self._best_stand_in = min(self._best_stand_in, STAND_INS.index(folded(found[0])))
        others = tuple(column for column in columns if column not in used)
        return Layout(filling, joined, found[0] if found else None, others)

    def _named(self, key: str, name: str, columns: tuple[Any, ...]) -> str | None:
        return self._sole(key, matching(name, columns))

    def _sole(self, key: str, found: list[str]) -> str | None:
        if len(found) > 1:
            raise InputError(
                f"both {quote(found[0])} and {quote(found[1])} could be the case's {key}. "
                f"Choose one, as in {self.naming.advice(**{key: found[0]})}."
            )
        return found[0] if found else None

    def _hold_to_one_use(self, column: Any, fills: bool, filling: dict[str, str]) -> None:
        """Refuse a file in which `answer` would stand in for `expected` in just the rows that leave that out."""
        if (key := _KEY_OF.get(folded(column), "")) and self._fills.setdefault(column, fills) != fills:
            # Every row needs an input, and this column is the one that both kinds of row have.
            better = self._first_filler.get(key, column) if fills else filling.get(key, column)
            raise InputError(
                f"{quote(column)} would be the {key} of some cases and metadata in others. Choose one column "
                f"for all, as in {self.naming.advice(**{key: column if key == 'input' else better})}."
            )
