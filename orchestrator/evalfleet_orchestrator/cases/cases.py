"""Turning rows, from a file or from the user's code, into cases with unique ids."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from numbers import Integral
from typing import Any

from evalfleet._declare.case import Case
from evalfleet._declare.fields import CASE_KEYS
from evalfleet_core.base.checks import MAX_CASE_BYTES, check_name, json_fault, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import to_json
from evalfleet_orchestrator.cases.columns import Columns, Fields
from evalfleet_orchestrator.cases.reading import TOO_LARGE, Rows

# Derived ids pair cases across experiments, so this form must never change.
_canonical = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def to_cases(
    rows: Rows, fields: Fields, name: str, unit: str, hint_if_empty: str = ""
) -> Iterator[tuple[str, str]]:
    """Yield each row's id and body. A message names a row as `NAME, UNIT NUMBER`, such as `a.csv, line 3`."""
    columns = Columns(fields)
    empty = True
    with closing(_Ids(unit)) as ids:
        for number, row in rows:
            try:
                given_id, body = _split(row, columns)
                case_id = None if given_id is None else _id_text(given_id)
                _check(body, case_id)
                if len(text := to_json(body)) > MAX_CASE_BYTES:
                    raise InputError(f"{TOO_LARGE}.")
                case_id = ids.add(case_id or ids.derive(body["input"]), number)
            except InputError as error:
                raise InputError(f"{name}, {unit} {number}: {error}", argument=error.argument) from None
            empty = False
            yield case_id, text
    if empty:
        raise InputError(f"There are no cases in {name}.{hint_if_empty}")
    if columns.unseen:
        missing = min(columns.unseen.values())
        raise InputError(f"fields names the column {missing!r}, which no case in {name} has.")


def _split(row: object, columns: Columns) -> tuple[object, dict[str, Any]]:
    """Return a row's id and its `CaseBody`. Columns that fill no key become metadata."""
    if type(row) is dict or isinstance(row, Mapping):
        filling, others = columns.layout(tuple(row))
        found = {key: row[column] for key, column in filling.items()}
        extra = {column: row[column] for column in others}
    elif isinstance(row, Case):
        found, extra = {key: getattr(row, key) for key in CASE_KEYS}, {}
        columns.unseen.clear()
    else:
        raise InputError(f'a case is an object such as {{"input": ..., "expected": ...}}, not {quote(row)}.')
    return found.get("id"), {
        "input": found["input"],
        "expected": found.get("expected"),
        "metadata": _metadata(found.get("metadata"), extra),
        "tags": _tags(found.get("tags")),
    }


def _metadata(given: object, extra: dict[str, Any]) -> dict[str, Any]:
    if given is None:
        return extra
    if not isinstance(given, Mapping):
        raise InputError(f"metadata must be an object of names and values, not {quote(given)}.")
    for key in extra.keys() & given.keys():
        if quote(extra[key]) != quote(given[key]) or extra[key] != given[key]:
            raise InputError(
                f"{quote(key)} is both a column and a key of metadata, and they differ. Rename one."
            )
    return {**given, **extra}


def _tags(given: object) -> list[str]:
    if given is None:
        return []
    tags = [given] if isinstance(given, str) else given
    if not isinstance(tags, list | tuple) or not all(isinstance(tag, str) for tag in tags):
        raise InputError(f"tags must be a list of texts, not {quote(given)}.")
    return list(tags)


def _id_text(given: object) -> str:
    if not isinstance(given, str | bool) and isinstance(given, Integral) and int(given).bit_length() < 1000:
        given = str(int(given))
    if not isinstance(given, str):
        raise InputError(f"the id {quote(given)} is neither text nor a whole number. Put it in quotes.")
    return str.__str__(check_name("the id", given))


def _check(body: dict[str, Any], case_id: str | None) -> None:
    for key in ("input", "expected", "metadata"):
        if fault := json_fault(body[key], tuples=key != "expected"):
            raise InputError(f"in case {case_id!r}, {key}{fault}" if case_id else f"{key}{fault}")


class _Ids:
    """The ids seen so far. They are kept in a temporary file, so that memory stays flat."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE ids (id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;"
            "CREATE TABLE repeats (id TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;"
        )

    def derive(self, case_input: object) -> str:
        """Return an id made from the input and how often it has occurred, whatever the other rows' order."""
        stem = hashlib.sha256(_canonical(case_input).encode()).hexdigest()[:16]
        if self._lookup("SELECT number FROM ids WHERE id = ?", stem) is None:
            return stem
        count = (self._lookup("SELECT count FROM repeats WHERE id = ?", stem) or 1) + 1
        self._db.execute("REPLACE INTO repeats VALUES (?, ?)", (stem, count))
        return f"{stem}-{count}"

    def add(self, case_id: str, number: int) -> str:
        if not self._db.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (case_id, number)).rowcount:
            first = self._lookup("SELECT number FROM ids WHERE id = ?", case_id)
            raise InputError(
                f"the id {case_id!r} repeats that of {self._unit} {first}. "
                "Give each case its own; ids are compared as text. "
                'If that column holds no ids, say fields={"id": None}.',
                argument="fields",
            )
        return case_id

    def close(self) -> None:
        self._db.close()

    def _lookup(self, query: str, key: str) -> int | None:
        row = self._db.execute(query, (key,)).fetchone()
        return None if row is None else int(row[0])
