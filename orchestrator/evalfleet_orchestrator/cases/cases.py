"""Turning rows, from a file or from the user's code, into cases with unique ids."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import Any, NamedTuple, TextIO

from evalfleet._declare.case import Case
from evalfleet._declare.fields import CASE_KEYS
from evalfleet_core.base.checks import MAX_CASE_BYTES, json_fault, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import holds_secret, to_json
from evalfleet_core.model.cases import CELLS_KEY, case_body, marked
from evalfleet_core.secrets.references import with_references
from evalfleet_orchestrator.cases.columns import Columns, Layout, nearest_path, no_column, no_input
from evalfleet_orchestrator.cases.ids import Ids, stem_of
from evalfleet_orchestrator.cases.naming import Naming
from evalfleet_orchestrator.cases.reading import TOO_LARGE, NoCases, Rows, TableRow


class Origin(NamedTuple):
    """Where rows come from. A message names one as `NAME, UNIT NUMBER`, such as `a.csv, line 3`."""

    name: str
    unit: str
    finite: bool = True
    """Whether the rows are known to end, so that those past a limit may be looked at."""
    if_empty: str = "Add one."


class _Draft(NamedTuple):
    """A case that later rows may yet change."""

    id: str
    """Its own, or else the stem of one."""
    stem: str
    """Not empty if it has no id of its own."""
    stand_in: str
    """The column that gave its `expected` for want of a better, if one did."""
    text: str


def to_cases(
    rows: Rows, naming: Naming, origin: Origin, limit: int | None, variables: set[str] | None
) -> Iterator[tuple[str, str]]:
    """Yield the id and the stored form of each row, or of the first `limit`.

    A secret becomes a reference, whose variable is added to `variables`. Without those, it is refused.
    """
    with ExitStack() as stack:
        ids = stack.enter_context(closing(Ids(origin.unit, naming)))
        reader = _Reader(naming, origin, ids, variables)
        held: TextIO | None = None
        count = held_count = 0
        for number, row in islice(rows, limit):
            draft, count = reader.draft(number, row), count + 1
            if held is None and not (draft.stem or draft.stand_in):
                yield draft.id, draft.text
                continue
            held = held or stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n"))
            _hold(held, draft)
            held_count += 1
        if count != limit:
            reader.check_whole(count)
        if held is None:
            return
        if count == limit and origin.finite:
            # A case must be the same under a limit as in a whole run. A fault past the limit concerns only that run.
            with suppress(InputError):
                for number, row in rows:
                    if reader.has_a_wanted_stem(row):
                        _hold(held, reader.draft(number, row))
        yield from islice(_settled(held, reader.columns, ids), held_count)


def _hold(held: TextIO, draft: _Draft) -> None:
    # An id holds no control character, and JSON text no raw tab or newline.
    held.write("\t".join(draft) + "\n")


def _settled(held: TextIO, columns: Columns, ids: Ids) -> Iterator[tuple[str, str]]:
    def drafts() -> Iterator[tuple[str, str, str]]:
        held.seek(0)
        for line in held:
            case_id, stem, stand_in, text = line[:-1].split("\t")
            if stand_in and not columns.stands_in(stand_in):
                text = to_json({**case_body(text), "expected": None})
            yield case_id, stem, text

    shared = ids.shared()
    for _, stem, text in drafts() if shared else ():
        ids.tell_apart(stem, text)
    for case_id, stem, text in drafts():
        yield ids.make(stem, text) if shared and stem else case_id, text


class _Reader:
    """The reader of one file's or function's rows."""

    def __init__(self, naming: Naming, origin: Origin, ids: Ids, variables: set[str] | None) -> None:
        self._variables = variables
        self.columns = Columns(naming)
        self._naming = naming
        self._origin = origin
        self._ids = ids
        self._first: Mapping[Any, Any] | None = None

    def draft(self, number: int, row: object) -> _Draft:
        try:
            found, layout = self._split(row)
            case_id = (
                None if found.get("id") is None else self._ids.give(self._referring(found["id"]), number)
            )
            from_cells = found["others"].get(CELLS_KEY) is True and found["others"].pop(CELLS_KEY)
            from_cells = from_cells or (isinstance(row, TableRow) and layout and _in_cells(row, layout))
            body = {
                "input": found["input"],
                "expected": found.get("expected"),
                "metadata": self._metadata(found.get("metadata"), found["others"]),
                "tags": self._tags(found.get("tags")),
            }
            _check(body, case_id)
            if holds_secret(text := to_json(body)):
                body = {key: self._referring(value) for key, value in body.items()}
                text = to_json(body)
            if from_cells and body["expected"] is not None:
                text = marked(text)
            if len(text) > MAX_CASE_BYTES:
                raise InputError(f"{TOO_LARGE}.")
        except InputError as error:
            raise InputError(f"{self._origin.name}, {self._origin.unit} {number}: {error}") from None
        stand_in = "".join(layout.stand_in.split()) if layout and layout.stand_in else ""
        if case_id:
            return _Draft(case_id, "", stand_in, text)
        self._ids.want(stem := stem_of(body["input"]))
        return _Draft(stem, stem, stand_in, text)

    def has_a_wanted_stem(self, row: object) -> bool:
        """Tell whether a row has no id, and shares its input with an earlier one that has none."""
        found, _ = self._split(row)
        return (
            found.get("id") is None
            and not json_fault(found["input"])
            and self._ids.wanted(stem_of(self._referring(found["input"])))
        )

    def _referring(self, value: Any) -> Any:
        variables = set[str]() if self._variables is None else self._variables
        referring = with_references(value, variables)
        if variables and self._variables is None:
            raise InputError(
                f"it holds the secret of {min(variables)}, which a dataset would keep for good. "
                "Take it out, and have the task read that variable."
            )
        return referring

    def check_whole(self, count: int) -> None:
        origin = self._origin
        if not count:
            raise NoCases(f"There are no cases in {origin.name}. {origin.if_empty}")
        if self.columns.unseen and self._first is not None:
            missing = next(iter(self.columns.unseen))
            near = nearest_path(missing, self._first)
            raise InputError(
                f"fields names the column {missing!r}, which no case in {origin.name} has. In the first case, "
                f"{no_column(missing, self._first)}. Name {repr(near) if near else 'one of those'}, or leave it out."
            )

    def _split(self, row: object) -> tuple[dict[str, Any], Layout | None]:
        """Return the row's value for each key of a case, and under `others` the columns that fill none."""
        if type(row) is dict or isinstance(row, Mapping):
            given = row
        elif isinstance(row, Case):
            self.columns.unseen.clear()
            return {"others": {}, **{key: getattr(row, key) for key in CASE_KEYS}}, None
        else:
            given = self._by_position(row)
        if self._first is None:
            self._first = given
        values = self._naming.lifted(given) if self._naming.paths else given
        if (layout := self.columns.layout(tuple(values))) is None:
            raise InputError(f"{self._no_input(given)}.")
        found = {key: values[column] for key, column in layout.filling.items()}
        for key, columns in layout.joined.items():
            parts = {label: values.get(column) for label, column in columns.items()}
            lacking = (
                map(_is_empty, parts.values()) if key == "input" else (p is None for p in parts.values())
            )
            found[key] = None if all(lacking) else parts
        if layout.stand_in:
            found["expected"] = values[layout.stand_in]
        if _is_empty(found["input"]):
            names = [layout.filling["input"]] if "input" in layout.filling else layout.joined["input"]
            under = " and ".join(map(quote, names))
            what = f"the cell under {under}" if isinstance(row, TableRow) else f"the input, under {under},"
            raise InputError(f"{what} is empty. Fill it, or delete the case.")
        empty = row.empty if isinstance(row, TableRow) else ()
        found["others"] = {column: values[column] for column in layout.others if column not in empty}
        return found, layout

    def _no_input(self, row: Mapping[Any, Any]) -> str:
        if row is self._first:
            return no_input(row, self._naming)
        return (
            f"{no_column(self._naming.input_name(), row)}. "
            "Give it its input as the cases before it have theirs, or delete it"
        )

    def _by_position(self, row: object) -> dict[str, Any]:
        listed = isinstance(row, list | tuple) and bool(row)
        if (
            isinstance(row, list | tuple)
            and self._naming.all_names
            and all(map(str.isdigit, self._naming.all_names))
        ):
            return {str(position): value for position, value in enumerate(row)}
        remedy = f"name its items by position, as in {self._naming.only(input=0)}" if listed else "delete it"
        raise InputError(
            f'a case is an object such as {{"input": ..., "expected": ...}}, not {quote(row)}. '
            f"Write it as one, or {remedy}."
        )

    def _metadata(self, given: object, extra: dict[str, Any]) -> dict[str, Any]:
        if given is None:
            return extra
        if not isinstance(given, Mapping):
            raise InputError(
                f"metadata must be an object of names and values, not {quote(given)}. "
                f"To keep it as any other column is kept, use {self._naming.advice(metadata=None)}."
            )
        for key in extra.keys() & given.keys():
            if quote(extra[key]) != quote(given[key]) or extra[key] != given[key]:
                raise InputError(
                    f"{quote(key)} is both a column and a key of metadata, and they differ. "
                    f"Rename one, or keep both with {self._naming.advice(metadata=None)}."
                )
        return {**given, **extra}

    def _tags(self, given: object) -> list[str]:
        if given is None:
            return []
        tags = [given] if isinstance(given, str) else given
        if not isinstance(tags, list | tuple) or not all(isinstance(tag, str) for tag in tags):
            raise InputError(
                f"tags must be a list of texts, not {quote(given)}. "
                f"Put each in quotes, or keep that column as metadata with {self._naming.advice(tags=None)}."
            )
        return list(tags)


def _is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def _in_cells(row: TableRow, layout: Layout) -> bool:
    """Tell whether `expected` is made of cells that were read as text."""
    columns = layout.joined.get("expected", {}).values() or [layout.filling.get("expected", layout.stand_in)]
    return any(column in row.texts for column in columns)


def _check(body: dict[str, Any], case_id: str | None) -> None:
    for key in ("input", "expected", "metadata"):
        if fault := json_fault(body[key], tuples=key != "expected"):
            raise InputError(f"in case {case_id!r}, {key}{fault}" if case_id else f"{key}{fault}")
