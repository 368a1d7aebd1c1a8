"""Refusing, before any trial, an eval whose scorers would have nothing to check."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypedDict

from evalfleet import Eval
from evalfleet.scorers._expected import is_blank, part
from evalfleet.scorers._spelling import nearly
from evalfleet.scorers._tools.known import known_names, misspelling
from evalfleet_core.base.checks import quote, without_partials
from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.client.datasets import Datasets
from evalfleet_orchestrator.cases import columns_of

_NAMED = 30


class Needs(TypedDict):
    """What an eval's scorers need of `expected`."""

    keys: dict[str, str | None]
    """By the name of each scorer that needs it, the key that it reads there, or None for all of it."""
    by_default: bool
    """Whether the eval names no scorers. On cases that are only inputs, it then just runs the agent."""


def needs_of(ev: Eval) -> Needs:
    keys = {scorer.name: scorer.reads for scorer in ev.scorers if scorer.needs_expected}
    return Needs(keys=keys, by_default=not ev.names_scorers)


def check_tool_names(ev: Eval) -> None:
    """Refuse a forbidden tool's name that nearly matches a stub's or a marked tool's."""
    for scorer in ev.scorers:
        names = getattr(without_partials(scorer.fn), "_evalfleet_tool_names", None)
        if names and (fault := misspelling(names, known_names(ev.stubs))):
            raise InputError(fault)


class ExpectedCheck:
    """What the cases seen so far give the scorers that need `expected`."""

    def __init__(self, needs: Needs) -> None:
        self._needs, self._by_default = needs["keys"], needs["by_default"]
        self._keys = sorted({key for key in needs["keys"].values() if key})
        self._takes_any = None in needs["keys"].values()
        self.satisfied = not needs["keys"]
        self._example: Any = None
        self._columns: dict[str, None] = {}

    @property
    def refuses(self) -> bool:
        return not (self.satisfied or (self._by_default and not self._columns))

    def watching(self, cases: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
        """Pass the cases on, and refuse one with a misspelt key."""
        for case_id, body in cases:
            # Parsing every case again would slow the start, and a plain `expected` has no key to misspell.
            if not self.satisfied or '"expected":null' in body or (self._keys and '"expected":{' in body):
                self.see(case_id, json.loads(body))
            yield case_id, body

    def see(self, case_id: str, case: Mapping[str, Any]) -> None:
        if (expected := case["expected"]) is None:
            self._see_columns(case_id, case["metadata"])
            return
        try:
            parts = [(key, part(expected, key)) for key in self._keys]
        except ValueError as error:
            raise InputError(f"In case {case_id!r}, {error}") from None
        # To expect no tool call is to expect something.
        if self._takes_any or any(
            found == [] if key == "tools" and not found else not is_blank(found) for key, found in parts
        ):
            self.satisfied = True
        elif self._example is None:
            self._example = expected

    def _see_columns(self, case_id: str, metadata: Mapping[str, Any]) -> None:
        for column in metadata if self._needs else ():
            if column not in self._columns and nearly(column, "expected"):
                raise InputError(
                    f"Case {case_id!r} has {column!r}, and no 'expected'. Rename it, or say "
                    f'fields={{"expected": "{column}"}} if every case spells it so.',
                )
            if len(self._columns) < _NAMED:
                self._columns[column] = None

    def finish_data(self, ev: Eval, *, limited: bool) -> None:
        """Refuse the eval's own data if no case in it gave a scorer anything."""
        if not self.refuses:
            return
        is_file = isinstance(ev.data, str | os.PathLike)
        where = f"{'the selection from ' * limited}{ev.data if is_file else 'the data'}"
        given = dict(ev.fields or {})
        by_position = any(type(each) is int for named in given.values() for each in _listed(named))

        def remedy(column: str) -> str:
            return _fields_text(
                {**given, "expected": int(column) if by_position and column.isdecimal() else column}
            )

        raise self.refusal(where, columns_of(ev) if is_file else [], remedy)

    def refusal(self, where: str, columns: list[str], remedy: Callable[[str], str]) -> InputError:
        scorers = ", ".join(self._needs)
        if self._example is not None:
            keys = " or ".join(f'expected["{key}"]' for key in self._keys)
            return InputError(
                f"No case in {where} has {keys}, so there is nothing for {scorers} to check. One has "
                f"expected={quote(self._example)}. Give the cases that key, or choose other scorers."
            )
        listed = ", ".join(map(repr, (columns or list(self._columns))[:_NAMED]))
        has = f" Its {'' if columns else 'other '}columns are {listed}." if listed else ""
        advice = (
            f"Name the column of right answers, as in {remedy(self._candidate(columns))}"
            if self._columns
            else "Give the cases one"
        )
        return InputError(
            f"No case in {where} has an `expected`, so there is nothing for {scorers} to check.{has} "
            f"{advice}, or choose scorers that need none. With scores=[], the agent only runs.",
        )

    def _candidate(self, columns: list[str]) -> str:
        """The last column that nothing reads, or else the path to a key within the `metadata` column."""
        own = [key for key in self._columns if key in columns or not columns]
        return own[-1] if own else f"metadata.{next(reversed(self._columns))}"


def _listed(named: Any) -> list[Any]:
    return list(named) if isinstance(named, list | tuple) else [named]


def _fields_text(fields: Mapping[str, Any]) -> str:
    values = ("None" if value is None else json.dumps(value, ensure_ascii=False) for value in fields.values())
    return (
        "fields={" + ", ".join(f'"{key}": {value}' for key, value in zip(fields, values, strict=True)) + "}"
    )


def check_dataset(datasets: Datasets, reference: str, needs: Needs) -> None:
    """Refuse a registry's dataset as a file of the same cases would be."""
    if not needs["keys"]:
        return
    try:
        dataset = datasets.find(reference)
    except RegistryError as error:
        raise InputError(str(error)) if error.status in (404, 409, 422) else error from None
    check, seen = ExpectedCheck(needs), False
    for record in datasets.records(dataset["dataset_id"], dataset["revision"]):
        if (case := record["case"]) is not None:
            check.see(record["alias"], case)
            seen = True
            # Paging through a large dataset is slow, and only the keys of a dict can be misspelt.
            if check.satisfied and not any(needs["keys"].values()):
                return
    if seen and check.refuses:
        remedy = "`evalfleet dataset push --field expected={}`".format
        raise check.refusal(f"the dataset {dataset['name']!r}", [], remedy)
