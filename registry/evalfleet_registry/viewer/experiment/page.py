"""An experiment's page, and its downloads."""

import functools
import time
from collections.abc import Iterable, Iterator
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse

from evalfleet_core import exports
from evalfleet_core.model.results import Result
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import cases, results
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import comparison, so_far
from evalfleet_registry.viewer.experiment import overview as experiment_overview
from evalfleet_registry.viewer.experiment import table as experiment_table
from evalfleet_registry.viewer.pages import Store, Workspace, render, templates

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
    asked: Annotated[experiment_table.Asked, Depends()],
    by: str | None = None,
) -> Response:
    started = time.monotonic()
    _compile_templates()
    with store.read() as conn:
        experiment = comparison.find(conn, workspace, experiment_id)
        table = experiment_table.read(conn, experiment, asked, started + _TABLE_S)
        figures, behind = so_far.read(conn, experiment, started + _FIGURES_S)
        overview = experiment_overview.read(conn, experiment, figures, by)
    overview["baseline_verdict"] = experiment_overview.baseline_verdict(store, experiment)
    return render(
        request,
        "experiment.html",
        live=experiment.status == "running" or behind or table.unread > 0,
        behind=behind,
        table=table,
        asked=asked,
        options=experiment_table.options(experiment, asked, figures.breakdown["slices"]),
        token=experiment_table.token,
        formats=exports.FORMATS,
        **overview,
    )


@router.get("/experiments/{experiment_id}/export")
def export(store: Store, workspace: Workspace, experiment_id: str, format: str | None = None) -> Response:
    chosen = exports.choose(format, None)
    with store.read() as conn:
        experiment = comparison.find(conn, workspace, experiment_id)
    return StreamingResponse(
        _in_chunks(_file(store, experiment, chosen)),
        media_type=chosen.media_type,
        headers={"Content-Disposition": f'attachment; filename="{experiment.id}{chosen.suffix}"'},
    )


@functools.cache
def _compile_templates() -> None:
    """Before reading, so that the first request's deadlines allow for it."""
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
    """No transaction stays open while a slow client reads."""
    after: int | None = -1
    while after is not None:
        with store.read() as conn:
            items, after = results.page(
                conn, experiment.key, after, _RESULTS_PER_READ, failed=False, case_id=None
            )
            cases.add_aliases(conn, experiment, items)
        yield from items


def _in_chunks(pieces: Iterable[str]) -> Iterator[str]:
    """Each item of a streamed response costs a hop between threads."""
    held: list[str] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= _CHUNK_CHARS:
            yield "".join(held)
            held, size = [], 0
    yield "".join(held)
