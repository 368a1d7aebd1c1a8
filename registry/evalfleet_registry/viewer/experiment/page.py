"""An experiment's page, and its downloads."""

import functools
import time
from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse

from evalfleet_core import exports
from evalfleet_core.base.batches import batched
from evalfleet_core.model.results import Result
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import cases, results
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import breakdown, comparison
from evalfleet_registry.viewer.experiment import overview, table
from evalfleet_registry.viewer.pages import Workspace, render, templates

router = APIRouter()

# From the start of a request, when each part stops reading results and shows what it has.
_TABLE_S = 0.65
_FIGURES_S = 0.45

_RESULTS_PER_READ = 500
_CHUNK_CHARS = 1 << 18


@router.get("/experiments/{experiment_id}")
def page(
    request: Request,
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    asked: Annotated[table.Asked, Depends()],
    by: str | None = None,
) -> Response:
    started = time.monotonic()
    _compile_templates()
    with store.read() as conn:
        experiment = comparison.find(conn, workspace, experiment_id)
        shown = table.read(conn, experiment, asked, started + _TABLE_S)
        figures, behind = breakdown.so_far(conn, experiment, started + _FIGURES_S)
    return render(
        request,
        "experiment.html",
        live=experiment.status == "running" or behind or shown.unread > 0,
        behind=behind,
        table=shown,
        asked=asked,
        options=table.options(experiment, asked, figures.breakdown["slices"]),
        token=table.token,
        formats=exports.FORMATS,
        **overview.read(store, experiment, figures, by),
    )


@router.get("/experiments/{experiment_id}/export")
def export(store: Store, workspace: Workspace, experiment_id: str, format: str | None = None) -> Response:
    chosen = exports.choose(format, None)
    with store.read() as conn:
        experiment = comparison.find(conn, workspace, experiment_id)
    return StreamingResponse(
        # Each item of a streamed response costs a hop between threads.
        map("".join, batched(_file(store, experiment, chosen), len, _CHUNK_CHARS)),
        media_type=chosen.media_type,
        headers={"Content-Disposition": f'attachment; filename="{experiment.id}{chosen.suffix}"'},
    )


@functools.cache
def _compile_templates() -> None:
    """Compile the page's templates before reading, so that the first request's deadlines allow for it."""
    for name in templates.list_templates(
        filter_func=lambda name: name.startswith(("experiment", "base", "parts"))
    ):
        templates.get_template(name)


def _file(store: Database, experiment: ExperimentRow, chosen: exports.Format) -> Iterator[str]:
    with store.read() as conn:
        view = (
            experiments.view_with_summary(conn, experiment)
            if chosen.needs_summary
            else experiments.view(experiment)
        )
    yield from chosen.write(view, _results(store, experiment))


def _results(store: Database, experiment: ExperimentRow) -> Iterator[Result]:
    """Yield every result. No transaction stays open while a slow client reads."""
    after: int | None = -1
    while after is not None:
        with store.read() as conn:
            items, after = results.page(
                conn, experiment.key, after, _RESULTS_PER_READ, failed=False, case_id=None
            )
            cases.add_aliases(conn, experiment, items)
        yield from items
