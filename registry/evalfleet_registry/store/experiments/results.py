"""Storing and reading results, which never change. `outside.results` stores those of an outside harness."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import sqlalchemy as sa
from pydantic_core import from_json
from sqlalchemy import ColumnElement, Connection, Row, and_, bindparam, func, insert, select

from evalfleet_core.analysis.scores import Scores, counted
from evalfleet_core.base.batches import batched
from evalfleet_core.model.cases import case_body
from evalfleet_core.model.results import Measurements, Result
from evalfleet_core.model.working import Receipt
from evalfleet_registry.refusals import Invalid, NotFound
from evalfleet_registry.store.db.database import PAGE_BYTES, first_page
from evalfleet_registry.store.experiments import tally
from evalfleet_registry.store.experiments.cases import resolved as cases
from evalfleet_registry.store.schema import results, traces
from evalfleet_registry.store.traces import codec
from evalfleet_registry.store.traces import rows as trace_rows
from evalfleet_registry.store.traces.codec import Encoded

_MEASUREMENTS_PER_QUERY = 2000

MEASUREMENTS_TEXT = sa.type_coerce(results.c.marks, sa.Text)
WITH_CASES = results.outerjoin(
    cases, and_(cases.c.experiment_key == results.c.experiment_key, cases.c.case_id == results.c.case_id)
)
_MEASUREMENTS = (
    select(results.c.number, results.c.case_id, MEASUREMENTS_TEXT)
    .where(results.c.experiment_key == bindparam("key"), results.c.number > bindparam("after"))
    .where(results.c.number < bindparam("stop", type_=sa.BigInteger))
    .order_by(results.c.number)
    .limit(_MEASUREMENTS_PER_QUERY)
)
_BYTES = codec.EVIDENCE_BYTES + func.coalesce(func.length(cases.c.body), 0)
_INSERT, _INSERT_TRACES = insert(results), insert(traces)


class ResultRow(NamedTuple):
    """The result of a trial that evalfleet ran, as the store holds it. `add` fills in the last two fields."""

    number: int
    case_id: str
    trial: int
    attempts: int
    trace_id: str
    created_at: float
    marks: Measurements
    evidence: str
    span_count: int = 0
    trace_bytes: int = 0


class NewResult(NamedTuple):
    """A result to store, with its trace and the scorer behind each score that is not named after one."""

    row: ResultRow
    trace: Encoded
    score_owners: Mapping[str, str]


def add(conn: Connection, experiment_key: int, sums: tally.Sums, finished: Iterable[NewResult]) -> None:
    """Store at least one result with its trace, and count each in `sums`, which the caller then stores."""
    new_results, new_traces = [], []
    for row, trace, score_owners in finished:
        outcome, cost_usd = row.marks["outcome"], row.marks["usage"]["cost_usd"] or 0
        try:
            root = next(span for span in trace.spans if span["parent_span_id"] is None)
            times_ns = root["start_ns"], root["end_ns"] - root["start_ns"]
            new_traces.append(
                trace_rows.row(experiment_key, row.trace_id, trace, *times_ns, cost_usd, row.number)
            )
        except (LookupError, StopIteration, TypeError, OverflowError):
            raise Invalid("A result's spans must hold its root span, and each needs a status.") from None
        failed = outcome != "ok" or bool(row.marks["scorer_errors"])
        stored = row._replace(span_count=len(trace.spans), trace_bytes=trace.text_bytes)._asdict()
        stored |= trace.evidence_columns(row.evidence)
        new_results.append(stored | {"experiment_key": experiment_key, "outcome": outcome, "failed": failed})
        tally.add(sums, row.case_id, row.marks, score_owners)
    conn.execute(_INSERT, new_results)
    conn.execute(_INSERT_TRACES, new_traces)


def read(conn: Connection, experiment_key: int, *where: ColumnElement[bool]) -> list[ResultRow]:
    query = select(*results.c[ResultRow._fields], results.c.evidence_rest)
    rows = conn.execute(query.where(results.c.experiment_key == experiment_key, *where))
    return [
        ResultRow._make(row[:-1])._replace(evidence=codec.evidence_text(row.evidence, row.evidence_rest))
        for row in rows
    ]


def measurements(
    conn: Connection, experiment_key: int, numbers: range = range(2**31 - 1)
) -> Iterator[tuple[str, Measurements]]:
    """Yield each result's case id and measurements, a case's trials together, in flat memory."""
    bounds = {"key": experiment_key, "after": numbers.start - 1, "stop": numbers.stop}
    while rows := conn.execute(_MEASUREMENTS, bounds).all():
        decoded = decode_measurements([row[2] for row in rows])
        yield from zip([case_id_of(case_id, number) for number, case_id, _ in rows], decoded, strict=True)
        bounds["after"] = rows[-1].number


def decode_measurements(texts: Sequence[str]) -> list[Measurements]:
    """Decode many at once, which is several times as fast as one by one."""
    array = f"[{','.join(texts)}]"
    try:
        return cast(list[Measurements], from_json(array))
    except ValueError:  # The faster parser refuses a lone surrogate.
        return cast(list[Measurements], json.loads(array))


def page(
    conn: Connection, experiment_key: int, after: int, limit: int, *, failed: bool, case_id: str | None
) -> tuple[list[Result], int | None]:
    """Return the results past a trial number, and the number to go on from. Large results make a short page."""
    c = results.c
    query = select(c.number, _BYTES).select_from(WITH_CASES).order_by(c.number)
    query = query.where(c.experiment_key == experiment_key, c.number > after)
    if failed:
        query = query.where(c.failed)
    if case_id is not None:
        query = query.where(of_case(case_id))
    numbers, last = first_page(conn, query, limit)
    return _numbered(conn, experiment_key, numbers), last


def first_of(conn: Connection, experiment_key: int, numbers: Sequence[int]) -> list[Result]:
    """Return the results of these trial numbers in the order given, or of as many of the first as fit a page."""
    c = results.c
    query = select(c.number, _BYTES).select_from(WITH_CASES)
    sizes = dict(conn.execute(query.where(c.experiment_key == experiment_key, c.number.in_(numbers))).all())
    return _numbered(conn, experiment_key, next(batched(numbers, sizes.__getitem__, PAGE_BYTES)))


def _numbered(conn: Connection, experiment_key: int, numbers: Sequence[int]) -> list[Result]:
    query = select(results, cases.c.body, cases.c.record_id).select_from(WITH_CASES)
    query = query.where(results.c.experiment_key == experiment_key, results.c.number.in_(numbers))
    found = {row.number: view(row) for row in conn.execute(query)}
    return [found[number] for number in numbers]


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
    query = select(*c["number", "case_id", "trace_id", "span_count", "trace_bytes", "marks"])
    query = query.where(c.experiment_key == experiment_key, c.number >= start, c.number < stop)
    return [receipt(row) for row in conn.execute(query.order_by(c.number))]


def receipt(row: ResultRow | Row[Any]) -> Receipt:
    return {
        "number": row.number,
        "case_id": row.case_id,
        "trace_id": row.trace_id,
        "span_count": row.span_count,
        "trace_bytes": row.trace_bytes,
        "scores": [name for name, value in row.marks["scores"].items() if value is not None],
    }


def view(row: Row[Any]) -> Result:
    """Make the document of a row that has its case's `body` and `record_id`, or whose evidence holds its case."""
    head = {
        "case_id": case_id_of(row.case_id, row.number),
        "trial": row.trial,
        "outcome": row.outcome,
        "dataset_record_id": row.record_id,
        "worker_id": None,
    }
    tail = {"attempts": row.attempts, "trace_id": row.trace_id}
    evidence = json.loads(codec.evidence_text(row.evidence, row.evidence_rest))
    return cast(Result, head | case_body(row.body or "{}") | row.marks | evidence | tail)


def add_counted(results: Iterable[Result], scores: Scores) -> None:
    """Give each result what it counts as in each headline."""
    for result in results:
        result["counted"] = {name: counted(result, name, spec.scale) for name, spec in scores.items()}


def case_id_of(given: str | None, number: int) -> str:
    """Return a result's case id. One that an outside harness gave none goes by its number."""
    return given or f"#{number}"


def of_case(case_id: str) -> ColumnElement[bool]:
    named = results.c.case_id == case_id
    if re.fullmatch("#[0-9]{1,9}", case_id):
        return named | (results.c.case_id.is_(None) & (results.c.number == int(case_id[1:])))
    return named
