"""Finding text in an experiment's trials, whatever its case and its white space.

Values are stored as ASCII JSON, in which the database can only narrow the search down: it would take `\\n` for
an n, and does not know that `\\u00c9` is a capital `\\u00e9`. What it finds is decoded and checked here,
and so is all evidence that is long enough to be stored compressed.
"""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, get_args

from sqlalchemy import ColumnElement, Connection, func, or_, select

from evalfleet_core.base.values import to_json
from evalfleet_core.model.scalars import Outcome
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments.results import MEASUREMENTS_TEXT
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports.stretches import IN_STRETCH, Stretch
from evalfleet_registry.store.schema import records, results
from evalfleet_registry.store.traces import codec

_LAST_CASED = 0x1E943
_ROWS_PER_FETCH = 200
_shown = json.JSONEncoder(ensure_ascii=False).encode


class Search:
    """A search looks in a trial's case id, input, expected value, output, tool calls, outcome, errors and comments."""

    def __init__(self, conn: Connection, experiment: ExperimentRow, text: str) -> None:
        self._conn, self._outside = conn, experiment.plan is None
        on_dataset = "dataset" in (experiment.plan or {})
        words = text.casefold().split()
        self._in_text = re.compile(r"\s+".join(map(re.escape, words))).search
        escaped = r"(?:\s|\\[nrt])+".join(re.escape(_shown(word)[1:-1]) for word in words)
        self._in_json = re.compile(escaped).search
        self._plainest = max(re.findall("[!#-[\\]-~]+", text), key=len, default="").lower()
        """Its longest part that JSON writes as it is."""
        c = cases.resolved.c
        alias = select(records.c.alias).where(records.c.id == c.case_id).scalar_subquery()
        # A record's own id is noise that nobody sees, so it has to be given whole.
        name = func.coalesce(alias, c.case_id) if on_dataset else c.case_id
        self._record_id = text.strip() if on_dataset and text.isascii() and text.isprintable() else None
        self._cases = select(c.position, c.case_id, name, c.body).where(
            or_(_may_name(conn, name, text), may_hold(conn, c.body, text), c.case_id == self._record_id)
        )
        r = results.c
        found = r.evidence_rest.is_not(None) | may_hold(conn, r.evidence, text)
        found |= r.failed & may_hold(conn, MEASUREMENTS_TEXT, text)
        if self._names("scorer_error"):
            found |= r.failed
        stretch = select(r.number, r.case_id, r.failed, MEASUREMENTS_TEXT, *codec.EVIDENCE).where(IN_STRETCH)
        self._outcomes = list(filter(self._names, get_args(Outcome)))
        self._results = stretch.where(found | _may_name(conn, r.case_id, text) if self._outside else found)

    def numbers(self, stretch: Stretch) -> set[int]:
        """Return the numbers of the trials that match, some of which may have no result yet."""
        trials = len(stretch.numbers) // len(stretch.positions)
        found: set[int] = set()
        own = self._cases.where(cases.resolved.c.experiment_key == stretch.experiment_key, stretch.of_cases)
        for position, case_id, name, body in () if self._outside else self._rows(own, {}):
            if case_id == self._record_id or self._holds(name) or self._in_case(json.loads(body or "{}")):
                found.update(range(position * trials, (position + 1) * trials))
        if self._outcomes:
            ended = select(results.c.number).where(IN_STRETCH, results.c.outcome.in_(self._outcomes))
            found.update(self._conn.scalars(ended, stretch.bounds))
        if len(found) == len(stretch.numbers):
            return found
        for number, case_id, failed, measurements, *evidence in self._rows(self._results, stretch.bounds):
            if number not in found and (
                self._in_evidence(codec.evidence_text(*evidence))
                or (failed and self._in_errors(json.loads(measurements)))
                or (self._outside and self._holds(case_id))
            ):
                found.add(number)
        return found

    def _rows(self, query: Any, parameters: dict[str, int]) -> Iterator[Any]:
        """Yield rows that are fetched a few at a time, since each may be megabytes."""
        with self._conn.execute(query, parameters, execution_options={"yield_per": _ROWS_PER_FETCH}) as rows:
            yield from rows

    def _in_case(self, case: dict[str, Any]) -> bool:
        return self._holds(case.get("input")) or self._holds(case.get("expected"))

    def _in_evidence(self, stored: str) -> bool:
        """Look in the output, the tool calls, the scorers' comments, and an outside harness's case."""
        if self._plainest not in stored.lower():
            return False
        evidence: dict[str, Any] = json.loads(stored)
        calls = evidence.get("tool_calls", ())
        parts = (call.get(part) for call in calls for part in ("name", "args", "result", "error"))
        comments = (detail.get("comment") for detail in (evidence.get("score_details") or {}).values())
        return any(map(self._holds, (evidence.get("output"), *parts, *comments))) or self._in_case(evidence)

    def _in_errors(self, measurements: dict[str, Any]) -> bool:
        errors = measurements["scorer_errors"].values()
        return any(map(self._holds, (measurements["error"], *errors))) or (
            bool(errors) and self._names("scorer_error")
        )

    def _names(self, outcome: str) -> bool:
        """Say whether the text is in an outcome's name, as an export or as a page writes it."""
        return self._holds(outcome) or self._holds(outcome.replace("_", " "))

    def _holds(self, value: object) -> bool:
        """Say whether a value holds the text. A structure holds what its JSON shows, and what its strings say."""
        if value is None:
            return False
        if isinstance(value, str):
            return self._in_text(value.casefold()) is not None
        if isinstance(value, dict) and any(type(own) is str and self._holds(own) for own in value.values()):
            return True
        text = _shown(value).casefold()
        return bool(self._in_text(text) or self._in_json(text))


def may_hold(conn: Connection, stored_json: ColumnElement[str], text: str) -> ColumnElement[bool]:
    """Make a condition that is true of all ASCII JSON that holds the text, and of little else."""
    return _like(conn, stored_json, "".join(map(_as_stored, text)))


def _may_name(conn: Connection, name: ColumnElement[Any], text: str) -> ColumnElement[bool]:
    """Make the same condition for a column of plain text."""
    parts = (_literal(one) if "!" <= one <= "~" else "%" if one.isspace() else "_" for one in text)
    return _like(conn, name, "".join(parts))


def _like(conn: Connection, column: ColumnElement[Any], pattern: str) -> ColumnElement[bool]:
    """Make a LIKE that ignores the case of ASCII letters, as SQLite always does."""
    if conn.dialect.name != "sqlite":
        column = func.lower(column.collate("C"))
    return column.like(f"%{pattern.lower()}%", escape="|")


def _as_stored(character: str) -> str:
    if character.isspace() or character in '"\\':
        return "%"  # These are written in one way within a string, and in another between strings.
    if character.isascii():
        return _literal(to_json(character)[1:-1])
    forms = [to_json(form)[1:-1] for form in _forms().get(character.casefold(), [character])]
    if len(set(map(len, forms))) > 1:
        return "%"
    return "".join(same[0] if len(set(same)) == 1 else "_" for same in zip(*forms, strict=True))


def _literal(text: str) -> str:
    return re.sub(r"[%_|]", r"|\g<0>", text)


@functools.cache
def _forms() -> dict[str, list[str]]:
    """List every character that has several cases, by their folded form."""
    forms = defaultdict(list)
    for character in map(chr, range(_LAST_CASED + 1)):
        if (folded := character.casefold()) != character:
            forms[folded].append(character)
    return {folded: [*others, folded] for folded, others in forms.items()}
