"""An experiment's breakdown: stored with the summary once it has ended, and derived on request until then."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import cast

from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from evalfleet_core.analysis.breakdown import Figures, FiguresBuilder
from evalfleet_core.analysis.slices import Label, labels
from evalfleet_core.base.batches import batched
from evalfleet_core.model.breakdown import Breakdown
from evalfleet_core.model.summary import Summary
from evalfleet_registry.store.db.database import Database, DiskFull, upsert
from evalfleet_registry.store.experiments import cases, packages, results
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import stretches
from evalfleet_registry.store.schema import breakdowns

TRIALS_READ_AFRESH = 5000
"""Up to this many, a page derives its figures whole, with no regard for its deadline."""
_TRIALS_READ_UNDER_LOCK = 5000
_CASES_PER_QUERY = 1000
_BYTES_PER_QUERY = 4_000_000


def derive(conn: Connection, experiment: ExperimentRow, by: str | None = None) -> Figures:
    """Derive the figures by reading every result once."""
    upcoming = case_labels(conn, experiment.key)

    def labels_of(wanted: str) -> tuple[Label, ...]:
        return next((own for case_id, own in upcoming if case_id == wanted), ())

    builder = FiguresBuilder(experiment.scores, by)
    builder.add(results.measurements(conn, experiment.key), labels_of)
    return _completed(conn, experiment, builder.figures())


def read(conn: Connection, experiment: ExperimentRow, by: str | None = None) -> Breakdown:
    """Return the breakdown. With `by`, it has only that key's slices, even if the stored one left them out."""
    stored = _stored(conn, experiment)
    if stored is not None and by is None:
        return stored
    if stored is not None and by in stored["slices"] and by not in stored["unsliced"]:
        return stored | {"slices": {by: stored["slices"][by]}, "unsliced": {}}
    return derive(conn, experiment, by).breakdown


def keep(conn: Connection, experiment: ExperimentRow, figures: Figures) -> None:
    """Store the figures of an experiment that can get no more results."""
    row = {"experiment_key": experiment.key, "document": figures.breakdown}
    conn.execute(upsert(conn, breakdowns).on_conflict_do_nothing(), row)
    if experiment.summary is None:
        experiments.change(conn, experiment, summary=figures.summary)


def keep_if_small(conn: Connection, experiment: ExperimentRow) -> None:
    """Store the figures within a writer's transaction. A large experiment's wait for `settle`, with no lock."""
    if experiment.done <= _TRIALS_READ_UNDER_LOCK:
        keep(conn, experiment, derive(conn, experiment))


def settle(database: Database, workspace_id: str, experiment_id: str) -> None:
    """Store the figures of an experiment that has ended without them. They can always be derived instead."""
    with database.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace_id)
        if experiment.status == "running" or _stored(conn, experiment):
            return
        figures = derive(conn, experiment)
    with suppress(DiskFull), database.write() as conn:
        keep(conn, experiment, figures)


_MEMORY: stretches.Memory[tuple[FiguresBuilder, set[int]]] = stretches.Memory(
    16, lambda scores: (FiguresBuilder(dict(scores)), set())
)
"""The figures of a large experiment as far as they have been read, and the start of each stretch in them."""


def so_far(conn: Connection, experiment: ExperimentRow, deadline: float) -> tuple[Figures, bool]:
    """Return the figures by a deadline on the monotonic clock, and whether asking again would read more.

    Those of a large running experiment leave out the stretches that still wait for a result. The summary's
    outcomes tell how many trials it covers.
    """
    if experiment.summary and (breakdown := _stored(conn, experiment)):
        return Figures(experiment.summary, breakdown), False
    if experiment.done <= TRIALS_READ_AFRESH:
        return derive(conn, experiment), False
    with _MEMORY.of(conn, experiment, tuple(experiment.scores.items())) as (builder, starts):
        behind = advanced = False
        for stretch in stretches.of(conn, experiment):
            if stretch.numbers.start in starts or not _is_final(conn, experiment, stretch):
                continue
            if behind := advanced and time.monotonic() > deadline:
                break
            by_case = defaultdict(tuple, case_labels(conn, experiment.key, stretch.of_cases))
            builder.add(results.measurements(conn, experiment.key, stretch.numbers), by_case.__getitem__)
            starts.add(stretch.numbers.start)
            advanced = True
        figures = deepcopy(builder.figures())
    return _completed(conn, experiment, figures), behind


def _is_final(conn: Connection, experiment: ExperimentRow, stretch: stretches.Stretch) -> bool:
    if experiment.status != "running" or (experiment.plan and experiment.done == experiment.total):
        return True
    return stretch.stored(conn) == len(stretch.numbers)


def _completed(conn: Connection, experiment: ExperimentRow, figures: Figures) -> Figures:
    """Add what the measurements cannot give: the cases' aliases, package versions and superseded usage."""
    summary, breakdown = figures
    packages.add_differences(conn, experiment.key, summary)
    examples = [example for group in breakdown["errors"]["groups"] for example in group["examples"]]
    cases.add_aliases(conn, experiment, [*examples, *breakdown["flaky"]["cases"]])
    return Figures(cast(Summary, summary | experiments.beside_results(conn, experiment)), breakdown)


def _stored(conn: Connection, experiment: ExperimentRow) -> Breakdown | None:
    query = select(breakdowns.c.document).where(breakdowns.c.experiment_key == experiment.key)
    return cast(Breakdown | None, conn.scalar(query))


def case_labels(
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
