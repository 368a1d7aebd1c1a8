"""The ids of cases: checking those that rows have, and making the others.

A made id pairs a case across experiments, so it depends on no row's place, and its form must never change. It is a
digest of the input. Where rows share an input and differ, a digest of the least that tells them apart follows it:
their metadata, or else all that they hold. Rows that are alike in everything are numbered.
"""

import hashlib
import json
import sqlite3
from numbers import Integral

from evalfleet_core.base.checks import name_fault, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.model.cases import case_body
from evalfleet_orchestrator.cases.naming import Naming

_canonical = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def stem_of(case_input: object) -> str:
    return _digest(case_input)[:16]


def _digest(value: object) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()


class Ids:
    """The ids of one file's or function's rows. They are kept in a temporary file, so that memory stays flat.

    Every row goes to `give` or `want`. If any input is `shared`, those with such a stem then go to `tell_apart`.
    Only after that can `make` be called.
    """

    def __init__(self, unit: str, naming: Naming) -> None:
        self._unit = unit
        self._naming = naming
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE given (id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;"
            "CREATE TABLE stems (id TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;"
            "CREATE TABLE made (id TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;"
            "CREATE TABLE kinds (stem TEXT, metadata TEXT, whole TEXT, PRIMARY KEY (stem, metadata, whole))"
            " WITHOUT ROWID;"
        )

    def give(self, given: object, number: int) -> str:
        """Check a row's own id, and return it as text."""
        if (
            not isinstance(given, str | bool)
            and isinstance(given, Integral)
            and int(given).bit_length() < 1000
        ):
            given = str(int(given))
        if not isinstance(given, str):
            raise self._refusal(f"the id {quote(given)} is neither text nor a whole number. Put it in quotes")
        if fault := name_fault(given):
            raise self._refusal(f"the id {quote(given)} {fault}. Change it")
        case_id = str.__str__(given)
        if not self._db.execute("INSERT OR IGNORE INTO given VALUES (?, ?)", (case_id, number)).rowcount:
            (first,) = self._db.execute("SELECT number FROM given WHERE id = ?", (case_id,)).fetchone()
            raise self._refusal(
                f"the id {case_id!r} repeats that of {self._unit} {first}. "
                "Give each case its own; ids are compared as text"
            )
        return case_id

    def want(self, stem: str) -> None:
        """Note a row that has no id."""
        self._db.execute(
            "INSERT INTO stems VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1", (stem,)
        )

    def wanted(self, stem: str) -> bool:
        return self._exists("stems WHERE id = ?", stem)

    def shared(self) -> bool:
        """Tell whether any stem cannot be an id as it is."""
        return self._exists("stems WHERE count > 1 OR id IN (SELECT id FROM given)")

    def tell_apart(self, stem: str, text: str) -> None:
        if self._exists("stems WHERE id = ? AND count > 1", stem):
            self._db.execute("INSERT OR IGNORE INTO kinds VALUES (?, ?, ?)", (stem, *_kind(text)))

    def make(self, stem: str, text: str) -> str:
        made = stem
        if self._exists("kinds WHERE stem = ? LIMIT 1 OFFSET 1", stem):
            metadata, whole = _kind(text)
            tied = self._exists("kinds WHERE stem = ? AND metadata = ? LIMIT 1 OFFSET 1", stem, metadata)
            made = f"{stem}-{whole if tied else metadata}"
        counting = (
            "INSERT INTO made VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
        )
        while True:
            (count,) = self._db.execute(counting, (made,)).fetchone()
            case_id = made if count == 1 else f"{made}-{count}"
            if not self._exists("given WHERE id = ?", case_id):
                return case_id

    def close(self) -> None:
        self._db.close()

    def _exists(self, rows: str, *values: str) -> bool:
        return self._db.execute(f"SELECT 1 FROM {rows}", values).fetchone() is not None

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"{cause}. If that column holds no ids, use {self._naming.advice(id=None)}.")


def _kind(text: str) -> tuple[str, str]:
    body = case_body(text)
    return _digest(body["metadata"])[:10], _digest([body["metadata"], body["expected"], body["tags"]])[:10]
