"""Two experiments' results, side by side, a case at a time.

One side is read in its own order and the other is looked up by id, so nothing depends on how text sorts.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, select

from evalfleet_core.gates.findings import CaseSide, is_changed
from evalfleet_core.model.results import Measurements
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments.results import MEASUREMENTS_TEXT, decode_measurements
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import results

_TRIALS_PER_QUERY = 500

_C = results.c
_MEASUREMENTS = select(_C.number, _C.case_id, MEASUREMENTS_TEXT).where(_C.experiment_key == bindparam("key"))
_PAGE = _MEASUREMENTS.where(_C.number > bindparam("after")).order_by(_C.number).limit(bindparam("limit"))
_NAMED = _MEASUREMENTS.where(_C.case_id.in_(bindparam("ids", expanding=True)))
_NUMBERED = _C.number.in_(bindparam("numbers", expanding=True))
_UNNAMED = _MEASUREMENTS.where(_NUMBERED)
_EVIDENCE = select(_C.number, _C.evidence).where(_C.experiment_key == bindparam("key"), _NUMBERED)

_TrialRow = Row[Any, Any, Any]
"""A result's number, case id and measurements, which are JSON text."""
Key = str | int
"""A case's id, or the result's number where an outside harness gave none."""
_Trials = dict[Key, list[_TrialRow]]


class Sides(NamedTuple):
    """The two experiments of a comparison."""

    baseline: ExperimentRow
    candidate: ExperimentRow


def paired(conn: Connection, sides: Sides) -> Iterator[tuple[Key, CaseSide, CaseSide]]:
    """Yield the baseline's cases in order, and then those that only the candidate has.

    A case that the candidate stopped before has its body and no trials. One that the baseline did is left out.
    """
    baseline, candidate = sides
    same_cases = _same_cases(*sides)
    matched = 0
    for page in _pages(conn, baseline):
        found = _lookup(conn, candidate, list(page))
        after = _bodies(conn, candidate, page if candidate.is_sample else found)
        before = after if same_cases else _bodies(conn, baseline, page)
        for key, rows in page.items():
            others = found.get(key, [])
            matched += len(others)
            yield key, CaseSide(_decoded(rows), before.get(key)), CaseSide(_decoded(others), after.get(key))
    if matched < candidate.done:
        for page in _pages(conn, candidate):
            found = _lookup(conn, baseline, list(page))
            unsampled = _bodies(conn, baseline, page) if baseline.is_sample else {}
            for key, rows in page.items():
                if key not in found and key not in unsampled:
                    yield key, CaseSide([], None), CaseSide(_decoded(rows), None)


def with_anchor(
    conn: Connection, anchor: Sequence[ExperimentRow], candidate: ExperimentRow
) -> Iterator[tuple[dict[str, CaseSide], CaseSide]]:
    """Yield each of the candidate's cases, after its trials in each of the anchor's runs, by the run's id."""
    others = [run for run in anchor if not _same_cases(run, candidate)]
    for page in _pages(conn, candidate):
        found = {run.id: _lookup(conn, run, list(page)) for run in anchor}
        bodies = {run.id: _bodies(conn, run, found[run.id]) for run in others}
        own = _bodies(conn, candidate, page) if others else {}
        for key, rows in page.items():
            before = {
                run: CaseSide(_decoded(trials.get(key, [])), bodies.get(run, {}).get(key))
                for run, trials in found.items()
            }
            yield before, CaseSide(_decoded(rows), own.get(key))


def measurements_of(
    conn: Connection, experiment: ExperimentRow, case_ids: Sequence[str]
) -> list[list[Measurements]]:
    """Return each case's trials. A result without a case id goes by `#NUMBER`."""
    numbers = {case_id: int(case_id[1:]) for case_id in case_ids if re.fullmatch("#[0-9]{1,9}", case_id)}
    found = _lookup(conn, experiment, [*case_ids, *numbers.values()])
    return [_decoded(found.get(case_id) or found.get(numbers.get(case_id, -1), [])) for case_id in case_ids]


def measurements_of_same(
    conn: Connection, experiment: ExperimentRow, other: ExperimentRow, case_ids: Sequence[str]
) -> list[list[Measurements]]:
    """Return each case's trials, which are none where the case has other content in `other`."""
    trials = measurements_of(conn, experiment, case_ids)
    if _same_cases(experiment, other) or not (experiment.plan and other.plan):
        return trials
    before, after = (cases.bodies(conn, side.key, case_ids) for side in (experiment, other))
    return [
        [] if is_changed(before.get(case_id), after.get(case_id)) else own
        for case_id, own in zip(case_ids, trials, strict=True)
    ]


def _same_cases(one: ExperimentRow, other: ExperimentRow) -> bool:
    digests = [side.plan and side.plan["cases_digest"] for side in (one, other)]
    return bool(digests[0]) and digests[0] == digests[1]


def _decoded(rows: Sequence[_TrialRow]) -> list[Measurements]:
    return decode_measurements([row[2] for row in rows])


def _pages(conn: Connection, experiment: ExperimentRow) -> Iterator[_Trials]:
    """Yield pages of whole cases. Only a sample lacks some trials of some cases."""
    trials = experiment.trials
    page = {"key": experiment.key, "after": -1, "limit": max(1, _TRIALS_PER_QUERY // trials) * trials}
    while rows := conn.execute(_PAGE, page).all():
        if experiment.is_sample and len(rows) == page["limit"] and rows[0].case_id != rows[-1].case_id:
            rows = [row for row in rows if row.case_id != rows[-1].case_id]  # The page may have cut it short.
        yield _by_case(rows)
        page["after"] = rows[-1].number


def _lookup(conn: Connection, experiment: ExperimentRow, keys: Sequence[Key]) -> _Trials:
    rows: list[_TrialRow] = []
    if ids := [key for key in keys if isinstance(key, str)]:
        rows += conn.execute(_NAMED, {"key": experiment.key, "ids": ids}).all()
    if numbers := [key for key in keys if isinstance(key, int)]:
        numbered = conn.execute(_UNNAMED, {"key": experiment.key, "numbers": numbers})
        rows += (row for row in numbered if row.case_id is None)
    return _by_case(rows)


def _by_case(rows: Sequence[_TrialRow]) -> _Trials:
    grouped: _Trials = defaultdict(list)
    for row in rows:
        grouped[row[0] if row[1] is None else row[1]].append(row)
    return grouped


def _bodies(conn: Connection, experiment: ExperimentRow, trials: _Trials) -> dict[Any, str]:
    if experiment.plan:
        return cases.bodies(conn, experiment.key, list(map(str, trials)))
    keys = {rows[0].number: key for key, rows in trials.items()}
    bodies = {}
    for number, text in conn.execute(_EVIDENCE, {"key": experiment.key, "numbers": list(keys)}):
        evidence = json.loads(text)
        # An outside harness gives no metadata, and need not give these either.
        given = {name: evidence[name] for name in ("input", "expected") if evidence[name] is not None}
        bodies[keys[number]] = json.dumps(given)
    return bodies
