"""Reading which slices an experiment's cases are in."""

import json
from collections.abc import Iterator

from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from evalfleet_core.analysis.slices import Label, labels
from evalfleet_core.base.batches import batched
from evalfleet_registry.store.experiments import cases

_CASES_PER_QUERY = 1000
_BYTES_PER_QUERY = 4_000_000


def in_order(
    conn: Connection, experiment_key: int, *wanted: ColumnElement[bool]
) -> Iterator[tuple[str, tuple[Label, ...]]]:
    """Yield each wanted case's id and labels, in the order of its results, in flat memory."""
    c = cases.resolved.c
    chosen = c.experiment_key == experiment_key, c.position > bindparam("after"), *wanted
    sizes = select(c.position, func.length(c.body)).where(*chosen).order_by(c.position)
    bodies = select(c.case_id, c.body).where(*chosen, c.position <= bindparam("last")).order_by(c.position)
    after = -1
    while rows := conn.execute(sizes.limit(_CASES_PER_QUERY), {"after": after}).all():
        for batch in batched(rows, lambda row: row[1] or 0, _BYTES_PER_QUERY):
            page = conn.execute(bodies, {"after": after, "last": batch[-1].position}).all()
            # Decoding a page at once takes half the time of decoding each row.
            decoded = json.loads(f"[{','.join([body or '{}' for _, body in page])}]")
            for (case_id, _), body in zip(page, decoded, strict=True):
                yield case_id, labels(body)
            after = batch[-1].position
