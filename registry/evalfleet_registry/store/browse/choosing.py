"""Filtering, searching and sorting an experiment's results, down to the trial numbers of one page."""

import math
import re
import time
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import Connection, Text, null, select, type_coerce

from evalfleet_core.analysis.slices import Label
from evalfleet_core.analysis.summary import counted
from evalfleet_core.base.values import to_json
from evalfleet_registry.store.browse.search import Search, may_hold
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import labels as breakdown_labels
from evalfleet_registry.store.reports import stretches
from evalfleet_registry.store.schema import results

ANY_ERROR = "any_error"
SCORER_ERROR = "scorer_error"
SCORE = "score:"

# Decoding a result's measurements takes several times as long as picking one figure out of their text. Quotes within a
# string are escaped, so no text of a user's can pass for these keys.
_BEFORE_FIGURE = {"duration": r'\},"duration_s":', "cost": r'"usage":\{[^{]*"cost_usd":'}
_BEFORE_SCORE = r'"scores":\{(?:"[^"\\]*+(?:\\.[^"\\]*+)*+":[^,}]++,)*?'


@dataclass(frozen=True)
class Choice:
    """Everything that is given must match."""

    outcome: str | None = None
    """An outcome, `SCORER_ERROR`, or `ANY_ERROR` for every trial that counts as an error."""
    failing: str | None = None
    """A score that the trial counts as less than 1 in."""
    label: Label | None = None
    text: str | None = None
    sort: str | None = None
    """`duration`, `cost`, or `SCORE` and a score's name. Otherwise the order is that of the cases."""


class Chosen(NamedTuple):
    numbers: list[int]
    matches: int
    unread: int
    """How many results there was no time to look at. Asking again goes on with them."""


class _Found(NamedTuple):
    stored: int
    numbers: "array[int]"
    figures: "array[float]"
    """What each is sorted by, or NaN if it has none."""


_MEMORY: stretches.Memory[dict[int, _Found]] = stretches.Memory(24, dict)


def choose(
    conn: Connection,
    experiment: ExperimentRow,
    choice: Choice,
    page: slice,
    *,
    descending: bool,
    deadline: float,
) -> Chosen:
    """`deadline` is on the monotonic clock."""
    if choice == Choice() and experiment.done == experiment.total:
        return Chosen(list(range(experiment.done)[:: -1 if descending else 1][page]), experiment.done, 0)
    if choice == Choice():
        query = select(results.c.number).where(results.c.experiment_key == experiment.key)
        query = query.order_by(results.c.number.desc() if descending else results.c.number)
        return Chosen(list(conn.scalars(query.slice(page.start, page.stop))), experiment.done, 0)
    scan, unread, advanced = _Scan(conn, experiment, choice), 0, False
    with _MEMORY.of(conn, experiment, choice) as known:
        for stretch in stretches.of(conn, experiment):
            before = known[stretch.numbers.start].stored if stretch.numbers.start in known else 0
            if before == len(stretch.numbers):
                continue
            if advanced and time.monotonic() > deadline:
                unread = max(0, experiment.done - sum(one.stored for one in known.values()))
                break
            # Counted first, so that a result which arrives meanwhile has the stretch read again.
            if (stored := stretch.stored(conn)) > before:
                known[stretch.numbers.start] = scan.read(stretch, stored)
                advanced = True
        found = [known[start] for start in sorted(known)]
    numbers = list(chain.from_iterable(one.numbers for one in found))
    if choice.sort is None:
        return Chosen((numbers[::-1] if descending else numbers)[page], len(numbers), unread)
    last = -math.inf if descending else math.inf
    keys = [figure if figure == figure else last for one in found for figure in one.figures]
    order = sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)
    return Chosen([numbers[index] for index in order[page]], len(numbers), unread)


class _Scan:
    def __init__(self, conn: Connection, experiment: ExperimentRow, choice: Choice) -> None:
        self._conn, self._choice, self._outside = conn, choice, experiment.plan is None
        self._search = None
        if choice.text:
            self._search = Search(conn, choice.text, on_dataset="dataset" in (experiment.plan or {}))
        c, measurements = results.c, type_coerce(results.c.marks, Text)
        reads_marks = choice.sort is not None or choice.failing is not None
        self._query = select(
            c.number,
            c.case_id if choice.label else null(),
            c.outcome,
            measurements if reads_marks else null(),
        )
        self._query = self._query.where(stretches.IN_STRETCH).order_by(c.number)
        if choice.outcome == ANY_ERROR:
            self._query = self._query.where(c.failed)
        elif choice.outcome == SCORER_ERROR:
            self._query = self._query.where(
                c.failed, measurements.not_like('%,"scorer|_errors":{},%', escape="|")
            )
        elif choice.outcome:
            self._query = self._query.where(c.outcome == choice.outcome)

    def read(self, stretch: stretches.Stretch, stored: int) -> _Found:
        choice = self._choice
        mentioning = self._search.numbers(stretch, outside=self._outside) if self._search else None
        rows: Any = [] if mentioning == set() else self._conn.execute(self._query, stretch.bounds).all()
        if mentioning is not None:
            rows = [row for row in rows if row[0] in mentioning]
        if rows and choice.label:
            labelled = self._labelled(stretch, choice.label)
            rows = [row for row in rows if row[1] in labelled]
        if choice.failing is not None:
            scores = _figures(SCORE + choice.failing, rows)
            rows = [row for row, score in zip(rows, scores, strict=True) if score < 1]
        figures = array("d", () if choice.sort is None else _figures(choice.sort, rows))
        return _Found(stored, array("i", [row[0] for row in rows]), figures)

    def _labelled(self, stretch: stretches.Stretch, label: Label) -> set[str]:
        likely = may_hold(self._conn, cases.resolved.c.body, label[1] or "")
        found = breakdown_labels.in_order(self._conn, stretch.experiment_key, stretch.of_cases, likely)
        return {case_id for case_id, labels in found if label in labels}


def _figures(sort: str, rows: Iterable[Any]) -> list[float]:
    """Of each row, from its outcome and the text of its measurements. NaN stands for none."""
    name = sort.removeprefix(SCORE)
    before = _BEFORE_FIGURE.get(sort) or f"{_BEFORE_SCORE}{re.escape(to_json(name))}:"
    find = re.compile(before + "([-0-9][^,}]*)?").search
    figures = []
    for _, _, outcome, measurements in rows:
        figure = float(match[1]) if (match := find(measurements)) and match[1] else None
        if outcome != "ok" and sort not in _BEFORE_FIGURE:
            part: Any = {"outcome": outcome, "scores": {name: figure}}
            figure = counted(part, name)
        figures.append(math.nan if figure is None else figure)
    return figures
