"""Reading which slices an experiment's cases are in, without fetching their inputs."""

import json
from collections.abc import Iterator

from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from evalfleet_core.analysis import slices
from evalfleet_core.analysis.slices import Label
from evalfleet_registry.store.experiments import cases

_CASES_PER_QUERY = 1000
_BODIES_PER_QUERY = 20
_TAIL_CHARS = 2000


def in_order(
    conn: Connection, experiment_key: int, *wanted: ColumnElement[bool]
) -> Iterator[tuple[str, tuple[Label, ...]]]:
    """Each wanted case's id and labels, in the order of its results, in flat memory."""
    c = cases.resolved.c
    tail = (
        func.substr(c.body, -_TAIL_CHARS)
        if conn.dialect.name == "sqlite"
        else func.right(c.body, _TAIL_CHARS)
    )
    query = select(c.position, c.case_id, tail).order_by(c.position).limit(_CASES_PER_QUERY)
    query = query.where(c.experiment_key == experiment_key, c.position > bindparam("after"), *wanted)
    after = -1
    while rows := conn.execute(query, {"after": after}).all():
        page = {case_id: slices.labels_in_tail(text or "") for _, case_id, text in rows}
        longer = [case_id for case_id, labels in page.items() if labels is None]
        for start in range(0, len(longer), _BODIES_PER_QUERY):
            bodies = cases.bodies(conn, experiment_key, longer[start : start + _BODIES_PER_QUERY])
            page.update(
                (case_id, slices.labels(json.loads(body or "{}"))) for case_id, body in bodies.items()
            )
        for case_id, labels in page.items():
            yield case_id, labels or ()
        if len(rows) < _CASES_PER_QUERY:
            return
        after = rows[-1].position
