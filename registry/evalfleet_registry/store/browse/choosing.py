"""Filtering, searching and sorting an experiment's results, down to the trial numbers of one page."""

import math
import time
from array import array
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import Connection, null, select

from evalfleet_core.analysis.causes import cause_id, errors_in
from evalfleet_core.analysis.scores import Scores, counted
from evalfleet_core.analysis.slices import Label
from evalfleet_core.model.results import Measurements
from evalfleet_registry.store.browse.search import Search, may_hold
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments.results import MEASUREMENTS_TEXT, decode_measurements
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import breakdown, stretches
from evalfleet_registry.store.schema import results

ANY_ERROR = "any_error"
SCORER_ERROR = "scorer_error"
SCORE = "score:"
_TRIALS_TRIED = 20_000


@dataclass(frozen=True)
class Choice:
    """A choice keeps the results that match everything that it gives."""

    outcome: str | None = None
    """An outcome, `SCORER_ERROR`, or `ANY_ERROR` for every trial that counts as an error."""
    failing: str | None = None
    """A score that the trial falls short in."""
    label: Label | None = None
    text: str | None = None
    sort: str | None = None
    """`duration`, `cost`, or `SCORE` and a score's name. Otherwise the order is that of the cases."""
    cause: str | None = None
    """The `cause_id` of one of the trial's errors."""
    blocked: str | None = None
    """A destination from which the guard kept the trial."""

    @property
    def needs_measurements(self) -> bool:
        return bool(self.sort or self.failing or self.cause or self.blocked) or self.outcome == SCORER_ERROR

    def fits(self, measurements: Measurements, scores: Scores) -> bool:
        """Say whether a result meets those of the conditions that only its measurements can answer."""
        if self.outcome == SCORER_ERROR and not measurements["scorer_errors"]:
            return False
        if self.cause and all(cause_id(*error) != self.cause for error in errors_in(measurements)):
            return False
        if self.blocked and all(one["destination"] != self.blocked for one in measurements.get("blocks", ())):
            return False
        if self.failing is None:
            return True
        scale = scores[self.failing].scale
        if (value := counted(measurements, self.failing, scale)) is None:
            return measurements["outcome"] not in ("ok", "lost")
        return scale.falls_short(value)


class Chosen(NamedTuple):
    """The trial numbers of one page, and how many results match in all."""

    numbers: list[int]
    matches: int
    unread: int
    """How many results there was no time to look at. Asking again goes on with them."""


class _Found(NamedTuple):
    """The matches among the `stored` results of one stretch."""

    stored: int
    numbers: "array[int]"
    figures: "array[float]"
    """What each is sorted by, or NaN if it has none."""


_MEMORY: stretches.Memory[dict[int, _Found]] = stretches.Memory(24, lambda choice: {})


def choose(
    conn: Connection,
    experiment: ExperimentRow,
    choice: Choice,
    page: slice,
    *,
    descending: bool,
    deadline: float,
) -> Chosen:
    """Choose a page from as many results as can be read by `deadline`, on the monotonic clock."""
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


def first_trials(
    conn: Connection, experiment: ExperimentRow, wanted: Collection[tuple[str, Choice]]
) -> dict[tuple[str, Choice], int]:
    """Find, for each case id and choice, the first of the case's trials that `fits`.

    It reads the earliest trials first, and gives up on a few cases sooner than read a whole experiment.
    """
    c, scores = results.c, experiment.scores
    query = select(c.case_id, c.trial, MEASUREMENTS_TEXT).where(c.experiment_key == experiment.key)
    found: dict[tuple[str, Choice], int] = {}
    start, stop, room = 0, 16, _TRIALS_TRIED
    while room > 0 and (left := set(wanted) - found.keys()):
        by_case = defaultdict(list)
        for case_id, choice in left:
            by_case[case_id].append(choice)
        band = query.where(c.case_id.in_(by_case), c.trial >= start, c.trial < stop)
        if not (rows := conn.execute(band.order_by(c.trial).limit(room)).all()):
            break
        for row, measurements in zip(rows, decode_measurements([row[2] for row in rows]), strict=True):
            for choice in by_case[row.case_id]:
                if choice.fits(measurements, scores):
                    found.setdefault((row.case_id, choice), row.trial)
        start, stop, room = stop, stop * 4, room - len(rows)
    return found


class _Scan:
    """A scan applies one choice to a stretch at a time."""

    def __init__(self, conn: Connection, experiment: ExperimentRow, choice: Choice) -> None:
        self._conn, self._choice, self._scores = conn, choice, experiment.scores
        self._search = Search(conn, experiment, choice.text) if choice.text else None
        c = results.c
        self._decodes = choice.needs_measurements
        case_id, text = c.case_id if choice.label else null(), MEASUREMENTS_TEXT if self._decodes else null()
        self._query = select(c.number, case_id, text).where(stretches.IN_STRETCH).order_by(c.number)
        if choice.outcome in (ANY_ERROR, SCORER_ERROR):
            self._query = self._query.where(c.failed)
        elif choice.outcome:
            self._query = self._query.where(c.outcome == choice.outcome)
        if choice.cause:
            self._query = self._query.where(c.failed)

    def read(self, stretch: stretches.Stretch, stored: int) -> _Found:
        choice = self._choice
        mentioning = self._search.numbers(stretch) if self._search else None
        rows: Any = [] if mentioning == set() else self._conn.execute(self._query, stretch.bounds).all()
        if mentioning is not None:
            rows = [row for row in rows if row[0] in mentioning]
        if rows and choice.label:
            labelled = self._labelled(stretch, choice.label)
            rows = [row for row in rows if row[1] in labelled]
        if not self._decodes:
            return _Found(stored, array("i", [row[0] for row in rows]), array("d"))
        found = _Found(stored, array("i"), array("d"))
        for row, measurements in zip(rows, decode_measurements([row[2] for row in rows]), strict=True):
            if choice.fits(measurements, self._scores):
                found.numbers.append(row[0])
                if choice.sort is not None:
                    found.figures.append(self._figure(choice.sort, measurements))
        return found

    def _labelled(self, stretch: stretches.Stretch, label: Label) -> set[str]:
        likely = may_hold(self._conn, cases.resolved.c.body, label[1] or "")
        found = breakdown.case_labels(self._conn, stretch.experiment_key, stretch.of_cases, likely)
        return {case_id for case_id, labels in found if label in labels}

    def _figure(self, sort: str, measurements: Measurements) -> float:
        """Return what a result is sorted by, or NaN if it has none."""
        if sort == "duration":
            return measurements["duration_s"]
        name, cost_usd = sort.removeprefix(SCORE), measurements["usage"]["cost_usd"]
        figure = cost_usd if sort == "cost" else counted(measurements, name, self._scores[name].scale)
        return math.nan if figure is None else figure
