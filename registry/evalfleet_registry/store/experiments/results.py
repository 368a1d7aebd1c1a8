"""Reading results. They are create-only: `commits` creates the fleet's, and `outside_results` the others."""

import json
import re
from collections.abc import Iterator
from typing import Any, cast

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Row,
    Text,
    and_,
    bindparam,
    func,
    select,
    type_coerce,
)

from evalfleet_core.model.results import Measurements, Result
from evalfleet_core.model.working import Receipt
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.experiments.cases import resolved as cases
from evalfleet_registry.store.schema import results

_PAGE_BYTES = 8_000_000
_MARKS_PER_QUERY = 2000

WITH_CASES = results.outerjoin(
    cases, and_(cases.c.experiment_key == results.c.experiment_key, cases.c.case_id == results.c.case_id)
)
_AFTER = and_(results.c.experiment_key == bindparam("key"), results.c.number > bindparam("after"))
_MARKS = (
    select(results.c.number, results.c.case_id, type_coerce(results.c.marks, Text))
    .where(_AFTER, results.c.number < bindparam("stop", type_=BigInteger))
    .order_by(results.c.number)
    .limit(_MARKS_PER_QUERY)
)


def measurements(
    conn: Connection, experiment_key: int, numbers: range = range(2**31 - 1)
) -> Iterator[tuple[str, Measurements]]:
    """Each result's case id and measurements, a case's trials together, in flat memory."""
    after = numbers.start - 1
    while rows := conn.execute(_MARKS, {"key": experiment_key, "after": after, "stop": numbers.stop}).all():
        # Decoding a page at once takes half the time of decoding each row.
        decoded = json.loads(f"[{','.join([row[2] for row in rows])}]")
        for (number, case_id, _), result_marks in zip(rows, decoded, strict=True):
            yield case_id_of(case_id, number), result_marks
        after = rows[-1].number


def page(
    conn: Connection, experiment_key: int, after: int, limit: int, *, failed: bool, case_id: str | None
) -> tuple[list[Result], int | None]:
    """The results past a trial number, and the number to go on from. Large results make a short page."""
    size = func.length(results.c.evidence) + func.coalesce(func.length(cases.c.body), 0)
    query = select(results.c.number, size).select_from(WITH_CASES).where(_AFTER).order_by(results.c.number)
    if failed:
        query = query.where(results.c.failed)
    if case_id is not None:
        query = query.where(of_case(case_id))
    sizes = conn.execute(query.limit(limit + 1), {"key": experiment_key, "after": after}).all()
    numbers: list[int] = []
    room = _PAGE_BYTES
    for number, length in sizes[:limit]:
        if room > 0:
            numbers.append(number)
            room -= length
    chosen = (results.c.experiment_key == experiment_key, results.c.number.in_(numbers))
    rows = conn.execute(
        select(results, cases.c.body, cases.c.record_id)
        .select_from(WITH_CASES)
        .where(*chosen)
        .order_by(results.c.number)
    )
    return [view(row) for row in rows], numbers[-1] if len(sizes) > len(numbers) else None


def trace_id(conn: Connection, experiment_key: int, case_id: str, trial: int) -> str:
    query = select(results.c.trial, results.c.trace_id)
    query = query.where(results.c.experiment_key == experiment_key, of_case(case_id))
    by_trial = {row.trial: row.trace_id for row in conn.execute(query)}
    if not by_trial:
        raise NotFound(f"Case {case_id!r} has no result in this experiment.")
    if trial not in by_trial:
        raise NotFound(f"Case {case_id!r} has no result for trial {trial}, only for {sorted(by_trial)}.")
    if by_trial[trial] is None:
        raise NotFound(f"The result of case {case_id!r} names no trace.")
    return cast(str, by_trial[trial])


def receipts(conn: Connection, experiment_key: int, start: int, stop: int) -> list[Receipt]:
    c = results.c
    query = select(c.number, c.case_id, c.trace_id, c.span_count, c.trace_bytes, c.marks).order_by(c.number)
    rows = conn.execute(query.where(c.experiment_key == experiment_key, c.number >= start, c.number < stop))
    return [
        {
            "number": number,
            "case_id": case_id,
            "trace_id": trace,
            "span_count": span_count,
            "trace_bytes": trace_bytes,
            "scores": [name for name, value in result_marks["scores"].items() if value is not None],
        }
        for number, case_id, trace, span_count, trace_bytes, result_marks in rows
    ]


def view(row: Row[Any]) -> Result:
    """Of a row that has its case's `body` and `record_id`. An outside result's evidence includes its case."""
    head = {
        "case_id": case_id_of(row.case_id, row.number),
        "trial": row.trial,
        "outcome": row.outcome,
        "dataset_record_id": row.record_id,
    }
    tail = {"attempts": row.attempts, "trace_id": row.trace_id}
    return cast(Result, head | json.loads(row.body or "{}") | row.marks | json.loads(row.evidence) | tail)


def case_id_of(given: str | None, number: int) -> str:
    """A result that an outside client gave no case id goes by its number."""
    return given or f"#{number}"


def of_case(case_id: str) -> ColumnElement[bool]:
    named = results.c.case_id == case_id
    if re.fullmatch("#[0-9]{1,9}", case_id):
        return named | (results.c.case_id.is_(None) & (results.c.number == int(case_id[1:])))
    return named
